"""Saved runs, runs with many parents, and runs with none."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gpuprobe import find_run
from gpuprobe.runs.folder import new_run_folder, run_folders

SAY = [sys.executable, "-c", "import triton; triton.say('hi')"]
# Ranks of one job meet, so none ends before all have started.
MEET = """
import glob, os, time, triton
triton.say('hi'); open('here' + os.environ['RANK'], 'w')
while len(glob.glob('here*')) < int(os.environ['WORLD_SIZE']): time.sleep(0.05)
time.sleep(float(os.environ.get('LINGER', 0)))
"""


@pytest.fixture
def show(gpuprobe, tally_env, tmp_path):
    return lambda *args: gpuprobe("show", "--json", *args, env=tally_env, cwd=tmp_path)


@pytest.fixture
def node(start, tally_env):
    def node(rank, size, *options, **env):
        env = {**tally_env, "RANK": str(rank), "WORLD_SIZE": str(size), **env}
        return start("tally", "run", "--json", *options, sys.executable, "-c", MEET, env=env)

    return node


def finish(parent):
    out, err = parent.communicate()
    assert out, err
    return json.loads(out)


def ranks(document):
    return [row["rank"] for row in document["tables"].get("words", [])]


def findings(document):
    return {finding["code"]: finding["message"] for finding in document["findings"]}


def test_folders_are_never_reused_and_the_newest_is_found(tmp_path):
    made = [new_run_folder(tmp_path, "a:b") for _ in range(3)]
    for age, folder in enumerate(made):
        (folder / "report.json").write_text("{}")
        os.utime(folder / "report.json", (age, age))
    assert run_folders(tmp_path) == made[::-1]
    assert made[0].name[15:] == "_a-b"
    assert new_run_folder("unused", str(tmp_path / "deep" / "x")).parent == tmp_path / "deep"


def test_show_gives_the_saved_report_and_checks_the_files(tally, show, tmp_path):
    saved = tally(SAY).json
    shown = show("gpuprobe-runs")
    assert (shown.code, shown.json["tables"]) == (0, saved["tables"])
    assert shown.json["checks"][-1]["passed"] is True
    folder = tmp_path / saved["folder"]
    (folder / "tally.txt").write_text("9\n")
    (folder / "tally_rank0.jsonl").unlink()
    shown = show(folder)
    assert shown.code == 1
    assert "tally.txt has changed" in shown.stdout
    assert "tally_rank0.jsonl is missing" in shown.stdout
    (folder / "manifest.json").write_text('{"format": "gpuprobe.run/99"}')
    assert "Upgrade gpuprobe" in show(folder).stderr


def test_raw_only_leaves_the_report_for_show(tally, show, tmp_path):
    folder = tmp_path / tally(SAY, "--raw-only").json["folder"]
    assert sorted(os.listdir(folder)) == ["job", "tally_rank0.jsonl"]
    assert ranks(show(folder).json) == [0]
    assert {"manifest.json", "report.json", "tally.txt"} < set(os.listdir(folder))
    assert show(folder).code == 0


def test_slurm_tasks_fill_one_folder_and_one_reports(node, tally, show, tmp_path):
    slurm = {"SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0"}
    tasks = [node(n, 3, **slurm, SLURM_PROCID=str(n), SLURM_STEP_NUM_TASKS="3") for n in range(3)]
    documents = [finish(task) for task in tasks]
    assert sorted(map(ranks, documents)) == [[], [], [0, 1, 2]]
    assert [task.returncode for task in tasks] == [0, 0, 0]
    (folder,) = run_folders(tmp_path / "gpuprobe-runs")
    assert show(folder).code == 0
    again = tally(SAY, env=slurm).json
    assert ranks(again) == [0]
    assert tmp_path / again["folder"] != folder


@pytest.mark.slow
def test_the_last_parent_reports_when_it_outlasts_the_wait(node):
    options = ["--run-id", "x", "--wait", "0"]
    early, late = node(0, 2, *options), node(1, 2, *options, LINGER="10")
    assert list(findings(finish(early))) == ["job.reported_elsewhere"]
    assert ranks(finish(late)) == [0, 1]


def test_expected_ranks_that_never_came_fail_the_run(tally):
    result = tally(SAY, "--run-id", "x", "--expect-ranks", 4, "--wait", 1, env={"RANK": "1"})
    assert result.code == 1
    assert findings(result.json) == {"job.missing_ranks": "Missing ranks: 0, 2-3, of 4."}


def test_folders_copied_together_read_as_one_run(node, show, tmp_path):
    parents = [node(n, 2, "--run-id", "x", "--out", f"node{n}") for n in range(2)]
    documents = [finish(parent) for parent in parents]
    assert [ranks(document) for document in documents] == [[0], [1]]
    for n, document in enumerate(documents):
        shutil.copytree(tmp_path / document["folder"], tmp_path / "beside" / f"copy{n}")
        shutil.copytree(tmp_path / document["folder"], tmp_path / "merged", dirs_exist_ok=True)
        shutil.copytree(tmp_path / f"node{n}", tmp_path / "nested" / f"node{n}", symlinks=True)
    for layout in ("beside", "merged", "nested"):
        result = show(layout)
        assert (result.code, ranks(result.json), findings(result.json)) == (0, [0, 1], {})


def test_env_arms_a_job_that_has_no_parent(gpuprobe, tally_env, show, tmp_path):
    arguments = ["env", "--out", "it's here", "--only", "tally"]
    exports = gpuprobe(*arguments, env=tally_env, cwd=tmp_path).stdout
    program = "import triton; triton.say('hi'); print(flush=True); input(); triton.say(triton.probe.receive('word'))"  # noqa: E501
    with subprocess.Popen(
        ["sh", "-c", f'{exports}\nexec python -c "{program}"'],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        job.stdout.readline()
        live = show("it's here").json
        find_run(tmp_path / "it's here").send("word", "sent")
        job.communicate(b"\n")
    assert live["tables"]["words"][0]["words"] == ["hi"]
    assert "job.still_running" in findings(live)
    ended = show("it's here").json
    assert ended["tables"]["words"][0]["words"] == ["hi", "sent"]
    assert "job.still_running" not in findings(ended)
    variables = gpuprobe(*arguments, "--format", "json", env=tally_env, cwd=tmp_path).json
    bootstrap, kept = variables["PYTHONPATH"].split(os.pathsep)
    assert os.path.exists(f"{bootstrap}/probes/tally/__init__.py")
    assert kept == tally_env["PYTHONPATH"]


def test_run_gives_each_probe_its_options_and_its_tables(gpuprobe, tally_env):
    options = ["--json", "--only", "tally", "--tally-mode", "farewell"]
    document = gpuprobe("run", *options, "--", *SAY, env=tally_env).json
    assert document["tables"]["tally.words"][0]["words"] == ["hi", "bye"]
    assert document["files"] == {"tally.tally": "tally.txt"}
    assert "no probe 'nope'" in gpuprobe("run", "--only", "nope", "--", *SAY).stderr
