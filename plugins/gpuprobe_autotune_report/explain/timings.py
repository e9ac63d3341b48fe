"""Sums and medians over the processes that tuned one kernel."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gpuprobe_autotune_report.model import Config, Tuning, Worker

#: A config this close to the best, in percent, is as good as it.
TOLERANCE_PCT = 2.0


def waited_s(costs: Iterable[tuple[Worker, float | None]]) -> float:
    """The time that a job waits for these costs. Its ranks pay theirs side by side."""
    totals: dict[Worker, float] = defaultdict(float)
    for worker, cost in costs:
        totals[worker] += cost or 0.0
    return max(totals.values(), default=0.0)


def median_times(tunings: Sequence[Tuning]) -> dict[str, float]:
    """By config id, the median time over several tunings of one key, if it failed in none."""
    times: dict[str, list[float]] = defaultdict(list)
    failed = set()
    for tuning in tunings:
        for trial in tuning.trials:
            if trial.time_ms is not None:
                times[trial.config.id].append(trial.time_ms)
            elif trial.error:
                failed.add(trial.config.id)
    return {name: statistics.median(found) for name, found in times.items() if name not in failed}


def consensus(tunings: Sequence[Tuning]) -> tuple[Config, float | None] | None:
    """One winner for a key that several processes tuned, and its median time.

    Of those that won somewhere, it is the fastest over all processes, then the most often chosen.
    """
    winners = {tuning.config.id: tuning.config for tuning in tunings if tuning.config}
    if not winners:
        return None
    votes = Counter(tuning.config.id for tuning in tunings if tuning.config)
    times = median_times(tunings)
    best = min(winners, key=lambda name: (times.get(name, float("inf")), -votes[name], name))
    return winners[best], times.get(best)


def at_stake_us(seconds: float) -> float | None:
    """For a finding: None where the source gives no costs."""
    return seconds * 1e6 or None
