"""LoRA adapters: reading peft's folders, and keeping the ones in use loaded."""
