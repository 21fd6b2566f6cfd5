"""What a drafted token costs and how likely it is to be accepted, both learned while serving."""

from collections.abc import Sequence

COST_MEMORY_STEPS = 64
OUTLIER = 2.0  # a step counts as at most this many times slower or faster than expected
PRIOR_SQUARES = 6.0  # the first guess at a row's cost counts as steps that differ this much

# A pick of confidence c is accepted about LEAST_CHANCE + CHANCE_PER_CONFIDENCE * c of the time.
# That is the fit for SmolLM2-135M drafting for SmolLM2-1.7B, on prose and code.
LEAST_CHANCE = 0.24
CHANCE_PER_CONFIDENCE = 0.76
FIRST_CONFIDENCE = 0.7
CONFIDENCE_MEMORY_TOKENS = 12
PRIOR_TOKENS = 4.0  # that rule counts as much as this many tokens of a task's own record
DECAY_PER_STEP = 0.97


class StepCost:
    """Predicts a step's seconds from its rows, by a linear fit to the model's recent steps."""

    def __init__(self, free_rows: float) -> None:
        """The first guess is that rows cost their full share of a step from `free_rows` on."""
        self._free_rows = free_rows
        self.num_steps = 0
        self._rows = self._seconds = self._variance = self._covariance = 0.0

    @property
    def per_row(self) -> float:
        prior = self._seconds / max(self._rows, self._free_rows)
        weight = PRIOR_SQUARES / min(max(self.num_steps, 1), COST_MEMORY_STEPS)
        slope = (self._covariance + weight * prior) / (self._variance + weight)
        return min(max(slope, prior / 4), self._seconds / max(self._rows, 1))

    def seconds(self, rows: int) -> float:
        return self._seconds + self.per_row * (rows - self._rows)

    def discount_history(self) -> None:
        """Give the next step as much weight as all before it."""
        self.num_steps = min(self.num_steps, 1)

    def observe(self, rows: int, seconds: float) -> None:
        if self.num_steps:
            expected = self.seconds(rows)
            seconds = min(max(seconds, expected / OUTLIER), expected * OUTLIER)
        self.num_steps += 1
        weight = 1 / min(self.num_steps, COST_MEMORY_STEPS)
        more_rows, more_seconds = rows - self._rows, seconds - self._seconds
        self._rows += weight * more_rows
        self._seconds += weight * more_seconds
        self._variance = (1 - weight) * (self._variance + weight * more_rows**2)
        self._covariance = (1 - weight) * (self._covariance + weight * more_rows * more_seconds)


class Acceptance:
    """Estimates the chance that a task's next drafted token is accepted.

    It compares how many were accepted so far with what the draft model's confidence predicted. An
    adapter, or a subject that the draft model does not know, lowers it. The record decays, so a
    task that has stopped drafting tries again.
    """

    def __init__(self) -> None:
        self._accepted = self._predicted = 0.0
        self._usual_confidence = FIRST_CONFIDENCE

    @property
    def usual_chance(self) -> float:
        """The chance that a pick still to be made is accepted, if all before it are."""
        return self._chance(self._usual_confidence)

    def expect(self, confidence: float) -> float:
        """Take note of a pick, and return its chance."""
        self._usual_confidence += (confidence - self._usual_confidence) / CONFIDENCE_MEMORY_TOKENS
        return self._chance(confidence)

    def decay(self) -> None:
        self._accepted *= DECAY_PER_STEP
        self._predicted *= DECAY_PER_STEP
        self._usual_confidence += (FIRST_CONFIDENCE - self._usual_confidence) * (1 - DECAY_PER_STEP)

    def record(self, confidences: Sequence[float], num_accepted: int) -> None:
        """Count a judged draft. Picks after the first rejected one were never judged."""
        self._accepted += num_accepted
        self._predicted += sum(map(_prior_chance, confidences[: num_accepted + 1]))

    def _chance(self, confidence: float) -> float:
        trust = (self._accepted + PRIOR_TOKENS) / (self._predicted + PRIOR_TOKENS)
        return min(trust * _prior_chance(confidence), 1.0)


def _prior_chance(confidence: float) -> float:
    return LEAST_CHANCE + CHANCE_PER_CONFIDENCE * confidence
