"""The example plugin, installed with pip as a third party's would be."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpuprobe-steps"
JOB = """
import time, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(14):
    model(torch.ones(4)).sum().backward()
    time.sleep(0.02)
    optimizer.step()
"""


@pytest.fixture(scope="module")
def with_example(gpuprobe, tmp_path_factory):
    home = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, home / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", home / "site", home / "source"], check=True)
    return lambda *args: gpuprobe(*args, env={"PYTHONPATH": home / "site"})


def test_it_is_listed(with_example):
    row = with_example("plugins", "--json").json["tables"]["plugins"][-1]
    assert (row["name"], row["version"], row["origin"]) == (
        "steps",
        "1.0",
        "package gpuprobe-steps",
    )


def test_its_commands_and_its_sink(with_example, tmp_path):
    ran = with_example("steps", "run", "--json", "--out", tmp_path, "--", "python", "-c", JOB)
    assert [row["step"] for row in ran.json["tables"]["times"]] == list(range(1, 14))
    assert ran.json["summary"]["median_ms"] >= 20
    gated = with_example(
        "steps", "budget", tmp_path, "--max-ms", 5, "--report", tmp_path / "m.prom"
    )
    assert gated.code == 1
    assert {"gpuprobe_ok 0.0", "gpuprobe_max_ms 5.0"} < set(
        (tmp_path / "m.prom").read_text().splitlines()
    )


def test_its_probe_joins_one_run_and_leaves_out_the_profiled_steps(with_example):
    options = ["--steps-skip", 2, "--profile-skip", 6, "--profile-steps", 2]
    result = with_example("run", "--json", *options, "--", "python", "-c", JOB)
    assert result.code == 0, result.stderr
    tables = result.json["tables"]
    steps = {row["step"] for row in tables["steps.times"]}
    assert {3, 12, 13} <= steps <= set(range(3, 14)) - {6, 7}
    assert any(row["name"] == "aten::linear" for row in tables["profile.ops"])
