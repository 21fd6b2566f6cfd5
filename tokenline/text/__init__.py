"""The text layer: prompts to ids, and ids to text, reasoning and tool calls. See `codec`."""
