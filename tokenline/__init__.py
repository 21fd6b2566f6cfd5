"""Serve a language model and its LoRA adapters as an exact, fast stream."""
