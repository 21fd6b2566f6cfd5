# A task for lm-eval, to run from the checkout's root: see docs/clients.md.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files: { test: examples/lm-eval/capitals.jsonl }
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: capital
metric_list:
  - metric: acc
