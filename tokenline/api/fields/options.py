"""Options of OpenAI's, vLLM's or ours that would change a result.

A route that has no field for one lets it pass only at the values listed, where it does nothing.
"""

from tokenline.api.body import NoOps

PROMPT_OPTIONS: NoOps = {
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [[]],
    "functions": [[]],
    "messages": [[]],
    "prompt": [""],
    "prompt_embeds": [],
    "reasoning_effort": [],
    "suffix": [""],
    "tools": [[]],
    "truncate_prompt_tokens": [],
    "adapter": [],
    "adapter_name": [],
}

GENERATION_OPTIONS: NoOps = {
    **PROMPT_OPTIONS,
    # OpenAI's
    "audio": [],
    "echo": [False],
    "function_call": ["none"],
    "max_completion_tokens": [],
    "modalities": [["text"]],
    "moderation": [],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
    # vLLM's
    "add_special_tokens": [True],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "early_stopping": [False],
    "ec_transfer_params": [{}],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "kv_transfer_params": [{}],
    "length_penalty": [1],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "prompt_logprobs": [],
    "repetition_detection": [],
    "return_prompt_text": [False],
    "return_token_ids": [False],
    "return_token_offsets": [False],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "structural_tag": [],
    "structured_outputs": [{}],
    "thinking_token_budget": [-1],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    "watermarking": [False],
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar", "decoding")},
    "guided_whitespace_pattern": [],
    # vllm-router adds these to the requests that it passes on.
    "no_stop_trim": [False],
    "return_hidden_states": [False],
    "return_logprob": [False],
    "separate_reasoning": [True],
    "stream_reasoning": [True],
    # The native stream's
    "resumable": [False],
}
