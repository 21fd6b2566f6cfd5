"""From a reply's ids to its deltas: bytes, stop strings, then reasoning and calls."""
