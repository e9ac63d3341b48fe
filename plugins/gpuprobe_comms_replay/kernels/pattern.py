"""The data of a checked replay: small integers that depend on the op, the rank and the position.

They are small enough that a reduction is exact in the op's own dtype, in whatever order the back
end adds them up. So a result is compared for equality, and no tolerance can hide a fault.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# Odd multipliers below 2^31, so that signed and unsigned 32-bit arithmetic agree on them.
MIX_1 = 0x2C1B3C6D
MIX_2 = 0x297A2D39
MIX_RANK = 0x61C88647
WORD = 0xFFFFFFFF

# Every integer up to this is exact in the dtype. uint8 keeps 255 free to mark unwritten output.
EXACT_UP_TO = {
    "int8": 127, "uint8": 127, "bfloat16": 256, "float16": 2048,
    "float32": 1 << 24, "float64": 1 << 24, "int32": 1 << 24, "int64": 1 << 24,
}  # fmt: skip
_EPSILON = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_MAX_FACTORS = 6  # of 1 or 2 each: 64 fits every dtype

COMBINE: dict[str, Callable[[int, int], int]] = {
    "sum": operator.add, "product": operator.mul, "min": min, "max": max,
    "band": operator.and_, "bor": operator.or_, "bxor": operator.xor,
}  # fmt: skip


@dataclass(frozen=True)
class Pattern:
    """What each rank holds at each position, and how a reduction combines the ranks.

    A value is `floor` plus `bits` bits of a hash. In a group too large for the dtype, only one
    rank in `stride` adds its bits at any position. An average is the sum over `divisor`, and is
    the one result that is rounded: it may be off by `tolerance` of its value.
    """

    seed: int
    bits: int
    stride: int = 1
    floor: int = 0
    combine: str = "sum"
    divisor: int = 1
    tolerance: float = 0.0

    def value(self, rank: int, position: int) -> int:
        """What `rank` contributes at `position`."""
        mixed = mix(position + self.seed)
        if (rank + (mixed >> 8)) % self.stride:
            return self.floor
        return self.floor + ((mixed * (2 * rank + 1) * MIX_RANK & WORD) >> (32 - self.bits))

    def combined(self, ranks: range, position: int) -> int:
        """The values of `ranks` reduced to one, before any division."""
        return functools.reduce(COMBINE[self.combine], (self.value(r, position) for r in ranks))


class Mismatch(NamedTuple):
    """How many elements are wrong, and the first of them."""

    wrong: int
    first: int


def mix(number: int) -> int:
    """A 32-bit hash of the low 32 bits of `number`."""
    mixed = number * MIX_1 & WORD
    mixed = (mixed ^ mixed >> 15) * MIX_2 & WORD
    return mixed ^ mixed >> 15


def make_pattern(key: int, dtype: str, reduce_op: str | None = None, ranks: int = 1) -> Pattern:
    """The richest pattern that stays exact when `ranks` ranks reduce it. `key` tells ops apart."""
    seed = mix(key + 1) >> 1
    limit = EXACT_UP_TO[dtype]
    if reduce_op == "product":
        return Pattern(seed, 1, -(-ranks // _MAX_FACTORS), floor=1, combine="product")
    if reduce_op not in ("sum", "avg"):
        return Pattern(seed, _bits(limit), combine=reduce_op or "sum")
    stride = -(-ranks // limit)
    bits = _bits(limit // -(-ranks // stride))
    if reduce_op == "sum" or ranks == 1:
        return Pattern(seed, bits, stride)
    # NCCL scales each rank's values first, so every one of the additions rounds.
    tolerance = min(0.25, (ranks + 1) * _EPSILON.get(dtype, 2.0**-23))
    return Pattern(seed, bits, stride, divisor=ranks, tolerance=tolerance)


def _bits(largest: int) -> int:
    return (largest + 1).bit_length() - 1
