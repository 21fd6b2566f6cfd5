"""Each back end runs the operations of `ops.py`, and is a `Model` to the batching loop."""
