"""The Triton kernels. Each file has its kernels, and the functions that launch them.

A launch allocates only through PyTorch and reads nothing back, so a CUDA graph can hold it. Inputs
are [rows, width], and may be columns of a wider tensor. Sums are float32. Offsets that grow with
a pool or a step are 64-bit. Counts of rows are not specialised on, so no step waits for a compiler.
"""
