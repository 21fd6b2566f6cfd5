"""The fields that several dialects share: their types, their ranges and their meaning."""
