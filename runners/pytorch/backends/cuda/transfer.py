"""Copies between the host and the device that wait for nothing.

They go through pinned memory from PyTorch's allocator, which hands a block out again only after
the copy that uses it is done. So any number of steps may be on their way.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return _pinned(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: NDArray[Any]) -> None:
    target.copy_(_pinned(array, target.device), non_blocking=True)


def _pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = None
        if tensors[0].is_cuda:
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> list[list[Any]]:
        """Wait for the copies, but not for work that was queued after them."""
        if self._done:
            self._done.synchronize()
        return [copy.tolist() for copy in self._copies]
