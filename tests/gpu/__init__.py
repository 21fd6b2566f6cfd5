"""`make gpu-check`: tests and a benchmark that need only torch, triton and transformers.

`make test-triton` runs the same tests on the CPU, in Triton's interpreter.
"""
