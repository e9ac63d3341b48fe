"""A job under gpuprobe behaves as it would alone, and its probes' files survive it."""

import json
import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from gpuprobe import InputError, read_events

SAY = "import triton; triton.say('hi')"


def words(result):
    return {row["label"]: row["words"] for row in result.json["tables"]["words"]}


def codes(result):
    return [finding["code"] for finding in result.json["findings"]]


def test_the_job_sees_what_it_would_alone(gpuprobe, tally_env, tmp_path):
    (tmp_path / "job.py").write_text(
        "import random, signal, sys; random.seed(1); import triton\n"
        "print(ascii([sys.argv, sys.path, sys.stdin.read(), random.random(), __name__]))\n"
        "print([signal.getsignal(n) for n in (1, 10, 13, 15)], type(triton.__loader__))\n"
        "sys.exit(7)"
    )
    job = [sys.executable, "job.py", "--out", "x", "", "*", "--", "--help", os.fsdecode(b"\xff")]
    alone = subprocess.run(
        job, input="in", cwd=tmp_path, env=os.environ | tally_env, capture_output=True, text=True
    )
    result = gpuprobe("tally", "run", "--", *job, stdin="in", cwd=tmp_path, env=tally_env)
    assert result.stdout.startswith(alone.stdout)
    assert result.code == alone.returncode == 7


def test_run_folder_and_json(tally, tmp_path, validate_schema):
    result = tally(f"print('noise'); {SAY}", "--name", "my job")
    assert "noise" in result.stderr
    folder = tmp_path / result.json["folder"]
    assert re.fullmatch(r"gpuprobe-runs/\d{8}-\d{6}_my job", result.json["folder"])
    assert result.json["summary"]["job_exit_code"] == 0
    assert json.loads((folder / "report.json").read_text()) == result.json
    manifest = json.loads((folder / "manifest.json").read_text())
    validate_schema(manifest, "run-manifest")
    listing = "".join(f"{entry['sha256']}  {name}\n" for name, entry in manifest["files"].items())
    subprocess.run(["sha256sum", "-c"], input=listing, cwd=folder, text=True, check=True)
    assert {"tally_rank0.jsonl", "tally.txt", "report.json"} < set(manifest["files"])
    header = read_events(folder / "tally_rank0.jsonl").header
    assert header["host"] == os.uname().nodename
    assert header.keys() >= {"pid", "device", "versions", "clock", "attempt", "rank"}


def test_a_job_in_an_environment_without_gpuprobe(tally, tmp_path):
    venv.create(tmp_path / "bare")
    (script := tmp_path / "job.sh").write_text(f'bare/bin/python -c "{SAY}"')
    script.chmod(0o755)
    assert words(tally([script])) == {"rank0": ["hi"]}


def test_the_users_sitecustomize_still_runs(tally, tally_env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'yes'")
    env = {"PYTHONPATH": f"{tally_env['PYTHONPATH']}:{tmp_path}"}
    result = tally("import sitecustomize, triton; triton.say(sitecustomize.MINE)", env=env)
    assert words(result) == {"rank0": ["yes"]}


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ([sys.executable, "-c", "pass"], "never imported torch or Triton"),
        ([sys.executable, "-I", "-c", "pass"], "without -I"),
    ],
)
def test_a_run_with_no_armed_process_fails_and_says_why(tally, command, reason):
    result = tally(command)
    assert (result.code, codes(result)) == (1, ["job.not_armed"])
    assert reason in result.stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [([], "no job command"), (["absent"], "absent: no such command"), (["a.py"], "-- python a.py")],
)
def test_a_command_that_cannot_start(tally, tmp_path, command, message):
    (tmp_path / "a.py").write_text("")
    result = tally(command)
    assert (result.code, result.stdout, os.listdir(tmp_path)) == (2, "", ["a.py"])
    assert message in result.stderr


def test_a_failing_probe_warns_and_the_job_goes_on(tally):
    result = tally("import triton; print('went on')", "--mode", "broken")
    assert (result.code, codes(result)) == (0, ["job.probe_failed"])
    assert "the probe broke" in result.stderr
    assert "went on" in result.stderr


def test_exit_callbacks_run_in_forks_and_after_errors(tally):
    program = (
        f"{SAY}; import multiprocessing as mp\n"
        "child = mp.get_context('fork').Process(target=triton.say, args=['child'])\n"
        "child.start(); child.join(); raise ValueError('boom')"
    )
    result = tally(program, "--mode", "farewell")
    (first, parent), (second, child) = words(result).items()
    assert (parent, child) == (["hi", "error boom", "bye"], ["child", "bye"])
    assert first == "rank0"
    assert re.fullmatch(r"rank0_.+-\d+", second)
    assert (result.code, codes(result)) == (1, ["job.failed"])


def test_a_killed_job_leaves_its_records_within_their_bound(tally):
    program = (
        "import os, triton; triton.say('group', sticky=True)\n"
        "for n in range(25): triton.say(n)\n"
        "os.kill(os.getpid(), 9)"
    )
    result = tally(program, "--keep-last", 10, env={"RANK": "3"})
    assert result.code == result.json["summary"]["job_exit_code"] == 137
    assert words(result) == {"rank3": ["group", *range(10, 25)]}
    assert result.json["tables"]["words"][0]["dropped"] == 10


def test_a_torn_last_record_is_dropped_and_a_damaged_one_named(tmp_path):
    (log := tmp_path / "log").write_text('{"format": "x/1"}\n{"a": Infinity}\n{"a"')
    events = read_events(log)
    assert (events.records, events.torn) == ([{"a": float("inf")}], True)
    log.write_text('{"format": "x/1"}\n{"a"\n{"a": 2}\n')
    with pytest.raises(InputError, match="line 2: a damaged record"):
        read_events(log)


@pytest.mark.parametrize("whole_group", [False, True])
def test_a_signal_reaches_the_job_once(start, tally_env, whole_group):
    program = (
        "import signal, time, triton; got = []\n"
        "signal.signal(signal.SIGUSR1, lambda *_: got.append(1)); print('ready', flush=True)\n"
        "while not got: time.sleep(0.01)\n"
        "time.sleep(1.5); print(len(got), flush=True); time.sleep(120)"
    )
    parent = start("tally", "run", "--", sys.executable, "-c", program, env=tally_env)
    assert parent.stdout.readline() == "ready\n"
    send = os.killpg if whole_group else os.kill
    send(parent.pid, signal.SIGUSR1)
    assert parent.stdout.readline() == "1\n"
    send(parent.pid, signal.SIGINT)
    assert parent.wait() == 130


def test_exit_on_request_waits_for_every_rank_and_ends_the_whole_script(tally, tmp_path):
    (tmp_path / "rank.py").write_text(
        # One write, as the pieces of two ranks' unbuffered prints can interleave.
        "import os, sys, time, triton; sys.stdout.write(f'pid {os.getpid()}\\n')\n"
        "time.sleep(int(os.environ['RANK']))\n"
        "triton.say('saved'); triton.probe.request_exit(); time.sleep(120)"
    )
    script = "RANK=0 python rank.py & RANK=1 python rank.py; wait; touch went-on"
    result = tally(["sh", "-c", script], env={"WORLD_SIZE": "2"})
    assert (result.code, words(result)) == (0, {"rank0": ["saved"], "rank1": ["saved"]})
    assert not (tmp_path / "went-on").exists()
    pids = [int(pid) for pid in re.findall(r"pid (\d+)", result.stderr)]
    assert len(pids) == 2
    assert all(not psutil.pid_exists(p) or psutil.Process(p).status() == "zombie" for p in pids)


def test_scratch_takes_the_export_first(tally, tmp_path):
    program = (
        "import triton\nwith triton.probe.output('big', 'big_{label}.bin') as path:\n"
        "    open(path, 'w').write(path)"
    )
    folder = tmp_path / tally(program, "--scratch", "local").json["folder"]
    assert Path((folder / "big_rank0.bin").read_text()).parent == tmp_path / "local"
    assert os.listdir(tmp_path / "local") == []
