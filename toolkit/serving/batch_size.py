"""Whether a batch pays on a CPU."""

from collections.abc import Sequence
from statistics import mean

SMOOTHING = 0.25  # the weight of the latest batch


class CpuBatching:
    """On a CPU, a batch shares its decoding steps, but encoding and prefill take as long as one by one.

    With P and D for one request's prefill and decoding, n requests wait nP + D in a batch, and on average
    (n + 1)(P + D) / 2 one after another. So a batch pays when D > P, which is judged by the recent requests.
    """

    def __init__(self) -> None:
        self._step_seconds = self._balance = 0.0

    @property
    def pays(self) -> bool:
        return self._balance > 0

    def record(self, prefill_seconds: float, decoding_seconds: float, new_tokens: Sequence[int]) -> None:
        """A batch's times before and after its first token, and the length of each of its answers."""
        steps = mean(new_tokens) - 1
        if len(new_tokens) == 1 and steps > 0:
            self._step_seconds = decoding_seconds / steps
        balance = steps * self._step_seconds - prefill_seconds / len(new_tokens)
        self._balance += SMOOTHING * (balance - self._balance)
