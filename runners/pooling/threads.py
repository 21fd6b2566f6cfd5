"""Limits PyTorch's threads for one thread, and leaves the count of a chat model's alone."""

import contextlib
import threading
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Inside, this thread's operations use no more than `count` threads."""
    usual = torch.get_num_threads()
    torch.set_num_threads(min(count, usual))
    # That call also set the count that new threads begin with. Another thread can set it back.
    restorer = threading.Thread(target=torch.set_num_threads, args=(usual,))
    restorer.start()
    restorer.join()
    try:
        yield
    finally:
        torch.set_num_threads(usual)
