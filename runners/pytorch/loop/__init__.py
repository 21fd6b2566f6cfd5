"""Continuous batching: which tokens run in each step, and which cache memory they hold."""
