"""gpuprobe's core. The names listed here are its public API; modules below it are private."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.lazy import lazy_exports

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gpuprobe.context import Context
    from gpuprobe.contracts import Demo, Diagnostic, Probe, Sink
    from gpuprobe.document import load_report
    from gpuprobe.errors import GpuprobeError, InputError, OutputError, UsageError
    from gpuprobe.hookspecs import hookimpl
    from gpuprobe.invoke import command
    from gpuprobe.launch.bootstrap._gpuprobe_runtime.runtime import Runtime
    from gpuprobe.launch.cli import job_command
    from gpuprobe.report import Chart, Check, Finding, Report, Series, Table
    from gpuprobe.runs.events import read_events
    from gpuprobe.runs.raw import Process, Run, find_run
    from gpuprobe.sinks import write_report

__all__ = [
    "Chart",
    "Check",
    "Context",
    "Demo",
    "Diagnostic",
    "Finding",
    "GpuprobeError",
    "InputError",
    "OutputError",
    "Probe",
    "Process",
    "Report",
    "Run",
    "Runtime",
    "Series",
    "Sink",
    "Table",
    "UsageError",
    "command",
    "find_run",
    "hookimpl",
    "job_command",
    "load_report",
    "read_events",
    "write_report",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "context": ["Context"],
        "contracts": ["Demo", "Diagnostic", "Probe", "Sink"],
        "document": ["load_report"],
        "errors": ["GpuprobeError", "InputError", "OutputError", "UsageError"],
        "hookspecs": ["hookimpl"],
        "invoke": ["command"],
        "launch.bootstrap._gpuprobe_runtime.runtime": ["Runtime"],
        "launch.cli": ["job_command"],
        "report": ["Chart", "Check", "Finding", "Report", "Series", "Table"],
        "runs.events": ["read_events"],
        "runs.raw": ["Process", "Run", "find_run"],
        "sinks": ["write_report"],
    },
)
