"""Continuous batching on PyTorch."""
