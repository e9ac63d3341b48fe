"""Quantities and lists as they read inside a sentence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuprobe.messages import number_ranges
from gpuprobe.sinks import cells


def duration(ns: float) -> str:
    return cells.duration(ns / 1000)


def size(count: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= scale:
            return f"{count / scale:,.{2 if abs(count) < 10 * scale else 1}f} {unit}"
    return f"{count:,.0f} B"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some(items: Sequence[str], limit: int = 5) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """rank 3; ranks 0-3, 7"""
    held = set(numbers)
    return f"{noun}{'s' * (len(held) != 1)} {some(number_ranges(held).split(', '), 12)}"


def short_kernel(name: str, limit: int = 70) -> str:
    """A kernel's name without its return type, template and arguments."""
    if not name.startswith(("Memcpy", "Memset")):
        bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
        name = bare.partition("<")[0].partition("(")[0] or name
    return name if len(name) <= limit else name[: limit - 3] + "..."
