"""The operations in plain PyTorch, on any device: what every other back end must compute."""

from .model import ReferenceModel, plain_logits

__all__ = ["ReferenceModel", "plain_logits"]
