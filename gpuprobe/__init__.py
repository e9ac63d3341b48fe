"""gpuprobe's core. The names listed here are its public API; modules below it are private."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.lazy import lazy_exports

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gpuprobe.errors import GpuprobeError, InputError, OutputError, UsageError
    from gpuprobe.report import Chart, Check, Finding, Report, Series, Table

__all__ = [
    "Chart",
    "Check",
    "Finding",
    "GpuprobeError",
    "InputError",
    "OutputError",
    "Report",
    "Series",
    "Table",
    "UsageError",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "errors": ["GpuprobeError", "InputError", "OutputError", "UsageError"],
        "report": ["Chart", "Check", "Finding", "Report", "Series", "Table"],
    },
)
