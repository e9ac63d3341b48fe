"""Phrases that the plugin's messages share."""

from __future__ import annotations

from collections.abc import Iterable

from gpuprobe.messages import number_ranges


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as a phrase: "rank 3", "ranks 0-2, 7"."""
    distinct = set(ranks)
    return f"rank{'s' * (len(distinct) != 1)} {number_ranges(distinct)}"


def counted(number: int, noun: str) -> str:
    """A number with its noun: "1 op", "2,000 ops"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
