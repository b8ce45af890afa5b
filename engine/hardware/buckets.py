"""Length buckets: the few sizes to which a device pads its tensors, if it must not meet every length.

MPS compiles a graph for each operator and each combination of shapes, and never frees one. Packed examples have a new
length in nearly every update, so a run would grow without end. With buckets it soon has every graph that it needs.
"""

from dataclasses import dataclass

_TOKEN_STEP = 16
_ATTENTION_STEP = 64  # coarser, because attention has a graph for each pair of a query and a key length
_BUCKETS_PER_DOUBLING = 4


@dataclass(frozen=True)
class Buckets:
    """Rounds lengths up or, if it is not enabled, leaves them as they are."""

    enabled: bool = False

    def tokens(self, count: int) -> int:
        """Return the number of rows that a tensor with a row for each of so many tokens is padded to."""
        return self._round_up(count, _TOKEN_STEP)

    def attention(self, length: int) -> int:
        """Return the length that one example's queries or keys are padded to."""
        return self._round_up(length, _ATTENTION_STEP)

    def most_tokens(self, count: int, micro_tokens: int) -> int:
        """Return the most rows that so many tokens can take, in micro-batches that are each padded."""
        if not self.enabled or count <= micro_tokens:
            return self.tokens(count)
        micro_batches = 2 * count // micro_tokens + 1  # packing leaves at most one of them half empty
        return count + count // _BUCKETS_PER_DOUBLING + micro_batches * _TOKEN_STEP

    def _round_up(self, length: int, least_step: int) -> int:
        if not self.enabled or length <= 1:  # generation takes one token at a time
            return length
        power_of_two_below = 1 << (length.bit_length() - 1)
        step = max(least_step, power_of_two_below // _BUCKETS_PER_DOUBLING)
        return -(-length // step) * step


EXACT_LENGTHS = Buckets()
