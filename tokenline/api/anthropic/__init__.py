"""Anthropic's Messages API, which Claude Code and the `anthropic` SDK speak."""
