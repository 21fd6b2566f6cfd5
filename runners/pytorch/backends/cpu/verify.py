"""The start-up check of the kernels against the reference back end."""

import contextlib
import hashlib
from pathlib import Path

import torch

from ...cache_folder import weights_identity
from ...selfcheck import ROUNDED_TOLERANCE, find_fault, probe_ids, tolerance_for
from ..reference import plain_logits
from .cache import FINGERPRINT, kernel_folder
from .model import CompiledModel


class KernelError(Exception):
    """The kernels were built, but do not give the reference's logits."""


def verify(model: CompiledModel, folder: Path) -> None:
    """Raise `KernelError` unless the model passes the self-check, or has passed it before.

    Widening a quantized model for the reference takes longer than all the rest of a start, so
    there a pass is remembered for these kernels, this CPU and these files.
    """
    weights = model.weights
    receipt = _receipt(model, folder) if weights.rounds_rows else None
    if receipt and receipt.exists():
        return
    probes = probe_ids(model.info)
    expected = plain_logits(weights.graph, weights.checkpoint, probes)
    is_exact = not weights.is_rounded and weights.kv.dtype == torch.float32
    tolerance = tolerance_for(weights.graph, torch.float32) if is_exact else ROUNDED_TOLERANCE
    if fault := find_fault(model, lambda ids: expected[probes.index(list(ids))], tolerance):
        raise KernelError(f"its self-check failed: {fault}")
    if receipt:
        with contextlib.suppress(OSError):
            receipt.touch()


def _receipt(model: CompiledModel, folder: Path) -> Path:
    config = (folder / "config.json").read_bytes()
    facts = FINGERPRINT, model.description, weights_identity(folder), config
    return kernel_folder() / f"passed-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"
