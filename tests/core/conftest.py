"""A throwaway plugin, and a report that holds everything that is awkward to render."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuprobe import Chart, Check, Finding, Report, Series, Table

AWKWARD = [
    "=SUM(A1:A9)",
    "[bold red]markup[/bold red] :smile:",
    "bell\x07 escape\x1b[31m",
    "<script>window.hacked = 1</script>",
    "<img src=x onerror='window.hacked = 1'>",
    "a | b *c* `d` <b>e</b> $x$",
    "<r><t>rich</t></r>",
    "https://example.com/",
    "größe 重み",
    "007",
]


@pytest.fixture
def awkward():
    return list(AWKWARD)


@pytest.fixture
def report():
    count = len(AWKWARD)
    things = Table(
        {
            "name": AWKWARD,
            "count": [1200 * n for n in range(count)],
            "time_us": [0.25, math.inf, None, *(1.5 * n for n in range(3, count))],
            "id": [2**63 + n for n in range(count)],
            "fits": [n % 2 == 0 for n in range(count)],
            "shape": [[n, 2] for n in range(count)],
        },
        title="Things",
    )
    return Report(
        "gpuprobe.sample.make/1",
        "The answer is <b>here</b>.",
        {"digest": "00ff", "size_bytes": 3 << 30, "worst": math.inf},
        {"things": things, "long": Table({"n": list(range(250))}), "none": Table({"x": []})},
        charts=[
            Chart("bar", "Bars", [Series(AWKWARD[3], AWKWARD, range(count))], AWKWARD[4], "us"),
            Chart("line", "Line", [Series("a", [1, 2, 4], [3, 1, 2])], log_x=True),
            Chart("scatter", "Dots", [Series(n, [1, 2], [3.5, None]) for n in AWKWARD[3:5]]),
            Chart("heatmap", "Map", [Series(n, ["0", "1"], [1, 2]) for n in AWKWARD[3:5]]),
            Chart("flame", "Flame", [Series("cpu", [f"main;{AWKWARD[3]}", "main;b;c"], [3, 4])]),
        ],
        checks=[
            Check("fine", True, "all 3"),
            Check("slow", False, "too slow", ("job.restarted",)),
            Check("unknown", None, "no device events", ("job.missing_ranks",)),
        ],
        findings=[
            Finding("job.restarted", "warning", f"Slow: {AWKWARD[3]} {AWKWARD[2]}", "Fix it.", 2e4),
            Finding("run.raw_only", "info", "Just so you know."),
        ],
    )


@pytest.fixture(scope="session")
def install_plugin(tmp_path_factory):
    """Make a distribution with one entry point, and return the variables that show it."""

    def install(name, source):
        site = tmp_path_factory.mktemp(f"site-{name}")
        if isinstance(source, Path):
            shutil.copytree(source, site / name)
        else:
            (site / f"{name}.py").write_text(source)
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[gpuprobe]\n{name} = {name}\n")
        return {"PYTHONPATH": str(site)}

    return install


@pytest.fixture(scope="session")
def tally_env(install_plugin):
    """The tally plugin, and an empty module named triton: importing it is what arms a probe."""
    env = install_plugin("tally", Path(__file__).parent / "tally")
    (Path(env["PYTHONPATH"]) / "triton.py").write_text("")
    return env


@pytest.fixture
def tally(gpuprobe, tally_env, tmp_path):
    """Run `gpuprobe tally run --json` on a Python program."""

    def run(program, *options, env=None, **more):
        command = [sys.executable, "-c", program] if isinstance(program, str) else program
        arguments = ["tally", "run", "--json", *options, "--", *command]
        return gpuprobe(*arguments, env={**tally_env, **(env or {})}, cwd=tmp_path, **more)

    return run


@pytest.fixture
def start(tmp_path):
    """Start gpuprobe without waiting for it. Whatever is left of it is killed afterwards."""
    started = []

    def start(*args, env=None):
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuprobe", *map(str, args)],
            env={**os.environ, **(env or {})},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        try:
            os.killpg(process.pid, signal.SIGKILL)
        except ProcessLookupError:
            continue


@pytest.fixture
def eventually():
    def wait(condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.05)
        return value

    return wait
