"""Timing helpers for the benchmarks. Each figure is a ratio to a peer or limit in the same run."""

from __future__ import annotations

import compileall
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
GPUPROBE = [sys.executable, "-P", "-m", "gpuprobe"]

# An installed copy has bytecode. A checkout under PYTHONDONTWRITEBYTECODE would be timed compiling.
for _source in ("gpuprobe", "plugins"):
    compileall.compile_dir(ROOT / _source, quiet=2)

# A child's peak memory starts from its parent's, so a small process stands between the two.
_MEASURE = """
import os, sys, time
start = time.perf_counter()
pid = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ)
_, status, usage = os.wait4(pid, 0)
figures = [time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss]
open(sys.argv[1], "w").write(str(figures))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Usage:
    """What a process took. The peak is that of the largest process in its tree."""

    wall_s: float
    cpu_s: float
    peak_rss_bytes: int
    stdout: str


def run_process(
    argv: Sequence[object], env: Mapping[str, str] | None = None, ok: Sequence[int] = (0, 1)
) -> Usage:
    """Run a command to its end. An exit code outside `ok`, or a traceback, is an error."""
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, figures.name, *map(str, argv)],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode not in ok or (done.returncode and "Traceback" in done.stderr):
            raise RuntimeError(f"{argv} exited with {done.returncode}:\n{done.stderr[-4000:]}")
        wall_s, cpu_s, peak = json.load(figures)
    return Usage(wall_s, cpu_s, peak * (1 if sys.platform == "darwin" else 1024), done.stdout)


def alternate(rivals: Mapping[str, Callable[[], object]], repeats: int = 5) -> dict[str, float]:
    """Each rival's median seconds, run in turns so that all meet the same noise.

    A rival may return its own time, as a float or a `Usage`.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats):
        for name, rival in rivals.items():
            start = time.perf_counter()
            result = rival()
            elapsed = time.perf_counter() - start
            own = result.wall_s if isinstance(result, Usage) else result
            times[name].append(own if isinstance(own, float) else elapsed)
    return {name: statistics.median(values) for name, values in times.items()}


def record(
    name: str,
    value: float,
    unit: str = "x",
    at_least: float | None = None,
    at_most: float | None = None,
    detail: str = "",
) -> None:
    """Print one figure beside its target."""
    target = ""
    if at_least is not None or at_most is not None:
        met = value >= at_least if at_least is not None else value <= at_most
        bound = f">= {at_least:g}" if at_least is not None else f"<= {at_most:g}"
        target = f"  [target {bound}: {'met' if met else 'MISSED'}]"
    print(f"{name}: {value:.4g} {unit}{target}" + (f"  ({detail})" if detail else ""), flush=True)


def skip(name: str, why: str) -> None:
    """Say that a figure cannot be measured here."""
    print(f"{name}: not measured ({why})", flush=True)


@contextlib.contextmanager
def workdir() -> Iterator[Path]:
    """A temporary folder, on the disk that TMPDIR names."""
    with tempfile.TemporaryDirectory(prefix="gpuprobe-bench-") as folder:
        yield Path(folder)


def shared_data() -> Path | None:
    """The folder of public sample files, if it lies beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    return folder if folder.is_dir() else None


def peer_python(*requirements: str) -> Path:
    """The Python of an environment that holds a peer tool, made on first use."""
    home = ROOT / ".nox" / "peers" / "".join(c if c.isalnum() else "-" for c in requirements[0])
    python, ready = home / "bin" / "python", home / "ready"
    if not ready.exists() or ready.read_text() != " ".join(requirements):
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        ready.write_text(" ".join(requirements))
    return python
