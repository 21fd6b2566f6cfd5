"""Where a sequence's images lie, and how they change its positions and its attention."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class ImageAttention(enum.Enum):
    """Whether a token of an image also sees the later tokens of that image."""

    CAUSAL = enum.auto()
    BIDIRECTIONAL = enum.auto()
    BIDIRECTIONAL_IN_WINDOWS = enum.auto()  # only in the layers with a sliding window


class ImageTokens(NamedTuple):
    """Neighbouring tokens of a prompt that stand for an image, or for one of its tiles."""

    start: int  # the position of the first
    # float32 [tokens, width], contiguous and on the CPU. A row is what takes the place of the
    # token's embedding, followed by a part of that size for each `ops.AddImageFeatures`.
    features: Tensor
    digest: str  # of the image
    grid_width: int = 0  # for multimodal rope: the tokens form a grid with this many columns
    attention: ImageAttention = ImageAttention.CAUSAL

    @property
    def is_bidirectional(self) -> bool:
        """In some layer they all see each other, so they must run in one step."""
        return self.attention is not ImageAttention.CAUSAL

    @property
    def end(self) -> int:
        return self.start + len(self.features)


class Stretch(NamedTuple):
    """Neighbouring positions that attend by one rule."""

    start: int
    end: int
    horizon: int = 0  # each also sees the later tokens before this position


class PromptImages:
    """The image tokens of one sequence, in order. Ranges are of positions in that sequence."""

    def __init__(self, runs: Sequence[ImageTokens]) -> None:
        self.runs = runs
        self._end = runs[-1].end
        self._rope_positions = np.repeat(np.arange(self._end)[:, None], 3, axis=1)
        self._rope_shift = 0  # of the text after the last image
        for run in runs:
            if run.grid_width:
                self._place_grid(run)

    def _place_grid(self, run: ImageTokens) -> None:
        """A grid takes up as many rope positions as its longer side, so later text moves back."""
        count, first = len(run.features), run.start + self._rope_shift
        rows, columns = np.divmod(np.arange(count), run.grid_width)
        self._rope_positions[run.start : run.end] = first + np.stack([0 * rows, rows, columns], 1)
        saved = count - max(count // run.grid_width, run.grid_width)
        self._rope_positions[run.end :] -= saved
        self._rope_shift -= saved

    def overlapping(self, start: int, end: int) -> list[ImageTokens]:
        if start >= self._end:
            return []
        return [run for run in self.runs if run.start < end and start < run.end]

    def features(self, start: int, end: int) -> Iterator[tuple[int, Tensor]]:
        """The features within a range, each with the offset of its first row from `start`."""
        for run in self.overlapping(start, end):
            first = max(start, run.start)
            yield first - start, run.features[first - run.start : end - run.start]

    def rope_positions(self, start: int, end: int) -> NDArray[np.int64]:
        """[tokens, 3]: the time, row and column of each token. For text, the three are equal."""
        later = np.arange(max(start, self._end), end) + self._rope_shift
        return np.concatenate([self._rope_positions[start:end], np.repeat(later[:, None], 3, 1)])

    def bidirectional_run_at(self, position: int) -> ImageTokens | None:
        """The bidirectional run that a span would cut in two by ending at this position."""
        runs = self.overlapping(position, position)
        return next((run for run in runs if run.is_bidirectional), None)


def stretches(images: PromptImages | None, start: int, end: int, has_window: bool) -> list[Stretch]:
    """Cut a range wherever a bidirectional image begins or ends, for one kind of layer."""
    found = []
    for run in images.overlapping(start, end) if images else ():
        if run.is_bidirectional:
            if start < run.start:
                found.append(Stretch(start, run.start))
            horizon = run.end if has_window or run.attention is ImageAttention.BIDIRECTIONAL else 0
            found.append(Stretch(max(start, run.start), min(end, run.end), horizon))
            start = run.end
    return [*found, Stretch(start, end)] if start < end else found
