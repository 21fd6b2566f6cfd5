"""Text is made here and nowhere else: prompts to ids, and ids to deltas. No I/O per request."""
