"""Turns a GGUF into a small folder in transformers' layout, which links to the file's weights."""
