"""Models that run on transformers' own modules, and so cover every architecture that it loads."""
