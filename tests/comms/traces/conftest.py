"""Fixtures for the readers, the recorder and the checker."""

import json
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).parent / "jobs"
SCENARIOS = """
every_op ddp fsdp tensor_parallel compiled housekeeping dumps never_joins skips extra swapped
wrong_size wrong_dtype wrong_reduce_op wrong_root wrong_splits unmatched_send sends_first
group_cycle raises ddp_uneven no_work profiled
"""


class Recorded:
    """One `comms record` of several scenarios, each of which is a job of its own."""

    def __init__(self, gpuprobe, folder, scenarios, *options):
        self.folder = folder
        job = [sys.executable, "many.py", folder, *scenarios]
        self.result = gpuprobe(
            "comms", "record", "--json", "--out", folder, *options, "--", *job,
            cwd=JOBS, env={"PYTHONDONTWRITEBYTECODE": 1},
        )  # fmt: skip
        self.report = self.result.json
        assert self.report["summary"]["job_exit_code"] == 0, self.result.stderr
        self.run = Path(self.report["folder"])

    def logs(self, scenario):
        by_pid = {
            json.loads(path.read_text().partition("\n")[0])["pid"]: path
            for path in self.run.glob("comms_*.jsonl")
        }
        return [
            by_pid[pid] for pid in json.loads((self.folder / "pids.json").read_text())[scenario]
        ]

    def saved(self, scenario, rank=0):
        return json.loads((self.folder / f"{scenario}.{rank}.json").read_text())


@pytest.fixture(scope="session")
def recorded(gpuprobe, tmp_path_factory):
    return Recorded(gpuprobe, tmp_path_factory.mktemp("recorded"), SCENARIOS.split())


@pytest.fixture(scope="session")
def recorded_rings(gpuprobe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rings")
    return Recorded(gpuprobe, folder, ["long_run", "long_hang"], "--keep-last", 20)


@pytest.fixture(scope="session")
def recorded_inductor(gpuprobe, tmp_path_factory):
    return Recorded(gpuprobe, tmp_path_factory.mktemp("inductor"), ["inductor"])


@pytest.fixture(scope="session")
def line_of():
    """The place of the line that a `# here: NAME` comment marks."""

    def find(name, script="scenarios.py"):
        lines = (JOBS / script).read_text().splitlines()
        (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# here: {name}"))
        return f"{script}:{number} "

    return find


@pytest.fixture
def write_ranks(tmp_path):
    """Write a PARAM file for each rank, and return their folder."""

    def write(*ranks, name="ranks"):
        (tmp_path / name).mkdir(exist_ok=True)
        for rank, entries in enumerate(ranks):
            if entries is not None:
                (tmp_path / name / f"{rank}.json").write_text(json.dumps(entries))
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def check(cli):
    """Run `comms check`. Gives the JSON report, with its findings' `codes` and their `text`."""

    def run(*args):
        result = cli("comms", "check", *args, "--json")
        report = result.json
        assert result.code == (report["summary"]["status"] != "healthy")
        report["codes"] = [finding["code"] for finding in report["findings"]]
        report["text"] = " ".join(finding["message"] for finding in report["findings"])
        return report

    return run
