"""The operations that carry a state from token to token. All of it is float32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...model import Span
from .attention import to_device

_CHUNK_TOKENS = 64


class Recurrences:
    """Runs the recurrent operations on one step's spans. `states` has a row for each slot."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = spans
        self._device = device
        self._slots = to_device([span.state for span in spans], device)
        self._sources: dict[int, tuple[Tensor, Tensor]] = {}
        self._prompts: list[tuple[slice, Span]] = []
        singles, row = [], 0
        for span in spans:
            if len(span.token_ids) == 1 and span.start > 0:
                singles.append((row, span.state))
            else:
                self._prompts.append((slice(row, row + len(span.token_ids)), span))
            row += len(span.token_ids)
        self._single_rows, self._single_slots = to_device(singles, device).view(-1, 2).T

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor) -> Tensor:
        """x: [rows, width]. weight: [width, taps]. states: [slots, taps - 1, width]."""
        taps = weight.shape[1]
        if taps not in self._sources:
            self._sources[taps] = self._plan_sources(taps)
        read, kept = self._sources[taps]
        inputs = torch.cat([x, states[self._slots].flatten(0, 1), x.new_zeros(1, x.shape[1])])
        states[self._slots] = inputs[kept]
        y = x * weight[:, -1]
        for tap in range(taps - 1):
            y.addcmul_(inputs[read[:, tap]], weight[:, tap])
        return y

    def _plan_sources(self, taps: int) -> tuple[Tensor, Tensor]:
        """Index the `taps - 1` inputs before each token, and after each span.

        They are rows of a table that holds the step's inputs, each span's state, and then zeros.
        """
        past, rows = taps - 1, sum(len(span.token_ids) for span in self._spans)
        zeros = rows + past * len(self._spans)
        read, kept, row = [], [], 0
        for index, span in enumerate(self._spans):
            state, size = rows + past * index, len(span.token_ids)
            sources = [state + i if span.start else zeros for i in range(past)]
            sources += range(row, row + size)
            read += [sources[i : i + past] for i in range(size)]
            kept.append(sources[size:])
            row += size
        return to_device(read, self._device), to_device(kept, self._device)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
    ) -> Tensor:
        """q, k: [rows, heads, key_dim]. v: [rows, heads, value_dim]. The gates: [rows, heads, 1].

        states: [slots, heads, key_dim, value_dim].
        """
        inputs = q, k, v, log_decay, beta
        output = torch.empty_like(v)
        if len(singles := self._single_rows):
            q, k, v, log_decay, beta = (each[singles, :, None] for each in inputs)
            state = states[self._single_slots].mul_(log_decay.exp())
            state.addcmul_(k.mT, beta * (v - k @ state))
            output[singles] = (q @ state).squeeze(2)
            states[self._single_slots] = state
        for rows, span in self._prompts:
            if span.start == 0:
                states[span.state].zero_()
            output[rows] = _delta_rule_in_chunks(states[span.state], *(x[rows] for x in inputs))
        return output


def _delta_rule_in_chunks(state: Tensor, *inputs: Tensor) -> Tensor:
    """Run the delta rule over one sequence, and change `state` in place.

    What a token writes depends linearly on what earlier ones wrote, so within a chunk the writes
    solve one triangular system, and only the step from chunk to chunk is sequential.
    """
    tokens = len(inputs[0])
    size = min(tokens, _CHUNK_TOKENS)
    # [chunks, heads, size, ...]. A token of zeros neither decays the state nor writes to it.
    q, k, v, log_decay, beta = (
        functional.pad(x, (0, 0, 0, 0, 0, -tokens % size)).unflatten(0, (-1, size)).transpose(1, 2)
        for x in inputs
    )
    total = log_decay.cumsum(2)
    since_start, until_end = total.exp(), (total[:, :, -1:] - total).exp()
    between = (total - total.mT).tril().exp().tril()  # [i, j]: the decay from token j to token i
    system = beta * (k @ k.mT) * between
    sides = beta * torch.cat([v, k * since_start], -1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.shape[-1], k.shape[-1]], -1)
    scores, q, k = (q @ k.mT) * between, q * since_start, k * until_end
    outputs = []
    for chunk in range(len(q)):
        written = from_values[chunk] - from_state[chunk] @ state
        outputs.append(q[chunk] @ state + scores[chunk] @ written)
        state.mul_(since_start[chunk, :, -1:]).add_(k[chunk].mT @ written)
    return torch.cat(outputs, 1).transpose(0, 1)[:tokens]
