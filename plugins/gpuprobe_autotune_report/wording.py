"""Small pieces of sentences that several reports use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from gpuprobe_autotune_report.model import Kernel

_EXAMPLES = 3


def count(number: int, noun: str) -> str:
    """A number with its noun: "1 key", "2 keys"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def seconds(value: float) -> str:
    """A time with no more digits than matter."""
    return f"{value:,.0f} s" if value >= 100 else f"{value:.3g} s"


def some(words: Sequence[str], separator: str = ", ", most: int = _EXAMPLES) -> str:
    """The first few words, and how many more there are."""
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return separator.join(words[:most]) + rest


class KernelNames:
    """A kernel's name, with its module where another kernel has the same name."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self._uses = Counter(name for name, _ in {(k.kernel, k.module) for k in kernels})

    @property
    def repeat(self) -> bool:
        """Whether any name is in use twice."""
        return any(uses > 1 for uses in self._uses.values())

    def __call__(self, kernel: Kernel) -> str:
        repeats = kernel.module and self._uses[kernel.kernel] > 1
        return f"{kernel.kernel} ({kernel.module})" if repeats else kernel.kernel
