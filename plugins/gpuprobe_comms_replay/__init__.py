"""Record, check, replay and benchmark collectives. The names listed here are the public API."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.lazy import lazy_exports

if TYPE_CHECKING:
    from .bench.sweep import BenchOptions, bench_collectives
    from .check import Verdict, check_trace
    from .readers import read_trace
    from .replay.options import ReplayOptions
    from .replay.run import replay_trace

__all__ = [
    "BenchOptions",
    "ReplayOptions",
    "Verdict",
    "bench_collectives",
    "check_trace",
    "read_trace",
    "replay_trace",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "bench.sweep": ["BenchOptions", "bench_collectives"],
        "check": ["Verdict", "check_trace"],
        "readers": ["read_trace"],
        "replay.options": ["ReplayOptions"],
        "replay.run": ["replay_trace"],
    },
)
