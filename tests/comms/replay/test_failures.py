"""Ranks that die or hang, and replays that are stopped: the op is named, and nothing is left."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest


@pytest.fixture(scope="module")
def trace(e, trace_of):
    # The planted faults strike at the op of 77 elements.
    return trace_of(
        [e.op("all_reduce", 8), e.op("barrier"), e.op("all_reduce", 77), e.op("barrier")]
    )


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("SIGKILL", "comms.rank_died", "rank 1 was killed by SIGKILL in all_reduce (entry 2)"),
        (
            "raise",
            "comms.rank_died",
            "rank 1 failed in all_reduce (entry 2): RuntimeError: the link",
        ),
        (
            "SIGSTOP",
            "comms.rank_hung",
            "rank 1 in all_reduce (entry 2), where the process has stop",
        ),
        ("sleep", "comms.rank_hung", "ranks 0-1 in all_reduce (entry 2)"),
    ],
)
def test_a_lost_rank_is_named(fault, code, words, gpuprobe, fabric, trace, findings, tmp_path):
    faulty = fabric(fault)
    arguments = [trace, "--nproc", 2, "--timeout", 5, "--backend", "gloo", "--json"]
    result = gpuprobe("comms", "replay", *arguments, env=faulty.env | {"TMPDIR": tmp_path})
    assert result.code == 1
    assert words in findings(result.json, code)[0]
    assert result.json["summary"]["culprit_ranks"] == ([0, 1] if fault == "sleep" else [1])
    assert len(faulty.pids()) == 2 and not any(map(psutil.pid_exists, faulty.pids()))
    assert not list(tmp_path.glob("gpuprobe*"))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_the_command_ends_its_ranks(number, code, fabric, trace, tmp_path):
    stuck = fabric("sleep")
    command = [sys.executable, "-P", "-m", "gpuprobe", "comms", "replay", trace, "--device=cpu"]
    with subprocess.Popen(
        command,
        env=os.environ | stuck.env | {"TMPDIR": str(tmp_path)},
        # A background job of a shell starts with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: all([77] in [c["sizes"] for c in stuck.calls(r)] for r in (0, 1)))
            family = psutil.Process(process.pid).children(recursive=True)
            hosts = {c.laddr.ip for child in family for c in child.net_connections()}
        finally:
            process.send_signal(number)
    assert hosts and hosts <= {"127.0.0.1", "::1"}
    assert process.returncode == code
    wait_until(lambda: not any(alive(child.pid) for child in family))
    assert not list(tmp_path.glob("gpuprobe*"))


def test_a_trace_that_would_hang_starts_no_rank(gpuprobe, fabric, e, trace_of):
    spy = fabric()
    healthy = [e.op("all_reduce", 8), e.op("all_reduce", 16)]
    trace = trace_of(healthy, [healthy[0], e.op("all_reduce", 32)], healthy)
    result = gpuprobe("comms", "replay", trace, "--json", env=spy.env)
    assert result.code == 1 and not spy.pids()
    assert result.json["summary"]["culprit_ranks"] == [1]
    assert result.json["findings"][0]["code"] == "comms.size_mismatch"
