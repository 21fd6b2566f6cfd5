"""Token ids in, token ids out: each runner implements `tokenline.contract.Runner`."""

import torch

# MKL detects the CPU in its first call of cos, exp or the like. A second thread that calls just
# then can get a kernel with half the digits (pytorch/pytorch#188792), which spoils a rotary table
# for good. So that call is made on one thread, on import: no other code of ours runs in a vLLM
# worker before its model loads.
torch.ones(1, device="cpu").cos()
