"""Three small lm-eval tasks on one back end. Prints the scores and each answer as JSON."""

import json
import sys
from pathlib import Path

import lm_eval

backend, model_args = sys.argv[1:]
FACTS = [
    ("The capital of France is", ["Paris", "a banana", "Tokyo"], 0),
    ("Water freezes into", ["steam", "ice", "gold"], 1),
    ("台灣的首都是", ["🦩", "東京", "台北"], 2),
    ("Two plus two is", ["four", "nine", "seventeen"], 0),
]
data = Path("facts.jsonl").absolute()
rows = [dict(zip(["question", "options", "answer"], fact, strict=True)) for fact in FACTS]
data.write_text("\n".join(map(json.dumps, rows)))


def task(output_type, metric, **fields):
    return {
        "task": output_type,
        "output_type": output_type,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "metric_list": [{"metric": metric}],
        **fields,
    }


tasks = [
    task(
        "multiple_choice",
        "acc",
        doc_to_text="question",
        doc_to_choice="options",
        doc_to_target="answer",
    ),
    task("loglikelihood_rolling", "bits_per_byte", doc_to_text="", doc_to_target="question"),
    task(
        "generate_until",
        "exact_match",
        doc_to_text="question",
        doc_to_target=" {{options[answer]}}",
        generation_kwargs={"until": [".", ","], "max_gen_toks": 5, "do_sample": False},
    ),
]
outcome = lm_eval.simple_evaluate(backend, model_args, tasks, batch_size=4, bootstrap_iters=0)
report = {
    name: {
        "score": outcome["results"][name][f"{config['metric_list'][0]['metric']},none"],
        "answers": [sample["filtered_resps"] for sample in outcome["samples"][name]],
    }
    for config in tasks
    for name in [config["task"]]
}
print(json.dumps(report))
