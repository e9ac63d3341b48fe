"""Counts, lists and quantities as they read inside a sentence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_MOST_RUNS = 12


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number with its noun: "1 op", "2,000 ops"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some(words: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """The first few words, and how many more there are."""
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return separator.join(words[:most]) + rest


def number_ranges(numbers: Iterable[int], most: int | None = None) -> str:
    """Numbers as runs: "0-3, 7". The list is cut after `most` runs."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [str(a) if a == b else f"{a}-{b}" for a, b in runs[:most]]
    return ", ".join(shown) + (" and more" if len(shown) < len(runs) else "")


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Numbered things: "step 3", "steps 0-3, 7". A long list is cut."""
    held = set(numbers)
    return f"{noun}{'s' * (len(held) != 1)} {number_ranges(held, _MOST_RUNS)}"


def size(count: float) -> str:
    """A number of bytes in the unit that suits it."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def duration(microseconds: float) -> str:
    """A time in the unit that suits it."""
    return _scaled(microseconds, 1000, ("us", "ms", "s"))


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    index = 0
    while abs(value) >= step and index < len(units) - 1:
        value, index = value / step, index + 1
    return f"{value:,.0f} {units[index]}" if abs(value) >= 100 else f"{value:.3g} {units[index]}"
