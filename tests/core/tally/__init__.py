"""A throwaway plugin. Its probe needs no torch, so that the launcher's tests are quick."""

import time
from pathlib import Path
from typing import Annotated

import typer

import gpuprobe
from gpuprobe import Probe, Report, Table, hookimpl

app = typer.Typer(help="Count things.")


def options(
    mode: Annotated[str, typer.Option("--mode")] = "",
    keep_last: Annotated[int | None, typer.Option("--keep-last")] = None,
):
    return {"mode": mode, "keep_last": keep_last}


def report(ctx, run):
    rows = []
    for process, path in run.files("tally", "words"):
        events = gpuprobe.read_events(path)
        words = [record["word"] for record in events.records]
        rows.append({**vars(process), "words": words, "dropped": events.dropped})
    with ctx.output("tally.txt") as path:
        path.write_text(f"{len(rows)}\n")
    table = Table.from_rows(["label", "rank", "attempt", "words", "dropped"], rows)
    return Report("gpuprobe.tally.run/1", tables={"words": table}, files={"tally": "tally.txt"})


@gpuprobe.command(app, "write")
def write(ctx, size: int = 10, hang: bool = False, crash: bool = False):
    with ctx.output("data.bin") as path:
        path.write_bytes(b"x" * size)
        if crash:
            raise KeyError("oops")
        if hang:
            print("writing", flush=True)
            time.sleep(120)
    return Report("gpuprobe.tally.write/1", summary={"size": size}, files={"data": "data.bin"})


PROBE = Probe("tally", Path(__file__).parent / "probe", options, report)
gpuprobe.job_command(app, "run", PROBE, help="Record the words that a job says.")


@hookimpl
def register_commands():
    return {"tally": app}


@hookimpl
def register_probes():
    return [PROBE]
