"""`gpuprobe steps run`, `gpuprobe steps budget`, and `--report FILE.prom` for every command."""

from __future__ import annotations

import itertools
import re
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

import gpuprobe
from gpuprobe import Check, Finding, Probe, Report, Sink, Table, hookimpl

app = typer.Typer(help="Time the steps of a job.")


@gpuprobe.command(app, "budget")
def budget(
    ctx: gpuprobe.Context,
    run: Annotated[Path, typer.Argument(help="A run of `gpuprobe steps run`.")],
    max_ms: Annotated[float, typer.Option("--max-ms", help="The longest median step.")] = 1000,
) -> Report:
    """Fail when a run's median step takes too long."""
    median = gpuprobe.load_report(run, "gpuprobe.steps.run").summary["median_ms"]
    if median is None:
        raise gpuprobe.InputError(run, "holds no timed step")
    report = Report("gpuprobe.steps.budget/1", summary={"median_ms": median, "max_ms": max_ms})
    report.checks.append(Check("step time", median <= max_ms, codes=("steps.too_slow",)))
    if median > max_ms:
        message = f"The median step takes {median:.1f} ms, over the budget of {max_ms:g} ms."
        hint = "Find the cause with `gpuprobe profile run`."
        report.findings.append(Finding("steps.too_slow", "error", message, hint))
    return report


def options(
    skip: Annotated[int, typer.Option("--skip", min=0, help="Steps to leave out first.")] = 0,
) -> dict[str, Any]:
    return {"skip": skip}


def report_steps(ctx: gpuprobe.Context, run: gpuprobe.Run) -> Report:
    rows = []
    for process, path in run.files("steps", "ends"):
        slowed = process.disturbed(by_others_than="steps")
        for before, step in itertools.pairwise(gpuprobe.read_events(path).records):
            start, end = before["end_ns"], step["end_ns"]
            if not any(other.start_ns < end and start < other.end_ns for other in slowed):
                took = (end - start) / 1e6
                rows.append({"rank": process.rank, "step": step["step"], "time_ms": took})
    median = statistics.median(row["time_ms"] for row in rows) if rows else None
    table = Table.from_rows(["rank", "step", "time_ms"], rows, title="Step times")
    title = f"Timed {len(rows)} steps."
    return Report("gpuprobe.steps.run/1", title, {"median_ms": median}, {"times": table})


def write_prometheus(report: Report, path: Path) -> None:
    """The summary's numbers, for node_exporter's textfile collector."""
    values = {"ok": report.ok, **report.summary}
    numbers = {re.sub(r"\W", "_", k): v for k, v in values.items() if isinstance(v, int | float)}
    path.write_text("".join(f"gpuprobe_{name} {float(v)}\n" for name, v in numbers.items()))


PROBE = Probe("steps", Path(__file__).parent / "probe", options, report_steps)
gpuprobe.job_command(app, "run", PROBE, help="Time each step of an unchanged job.")


@hookimpl
def register_commands() -> dict[str, typer.Typer]:
    return {"steps": app}


@hookimpl
def register_probes() -> list[Probe]:
    return [PROBE]


@hookimpl
def register_sinks() -> list[Sink]:
    return [Sink(".prom", write_prometheus)]


@hookimpl
def register_finding_codes() -> list[str]:
    return ["steps.too_slow"]
