"""`tokenline check`: the runner's logprobs beside those of transformers and peft."""
