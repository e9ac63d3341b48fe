"""See what Triton's autotuner chose and what that cost, and make it repeatable."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.lazy import lazy_exports

if TYPE_CHECKING:
    from gpuprobe_autotune_report.apply import apply_pins
    from gpuprobe_autotune_report.callback import AutotuneReportCallback, add_autotune_callback
    from gpuprobe_autotune_report.collect import collect_autotune_configs
    from gpuprobe_autotune_report.probe.pins import UnpinnedKeyError

__all__ = [
    "AutotuneReportCallback",
    "UnpinnedKeyError",
    "add_autotune_callback",
    "apply_pins",
    "collect_autotune_configs",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "apply": ["apply_pins"],
        "callback": ["AutotuneReportCallback", "add_autotune_callback"],
        "collect": ["collect_autotune_configs"],
        "probe.pins": ["UnpinnedKeyError"],
    },
)
