"""Start the ranks, watch them, and end them, whatever happens."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from gpuprobe import Context, Finding, UsageError
from gpuprobe.messages import say

from . import board
from .failures import Scene
from .job import Folder, Job, Measured, Program

_POLL_S = 0.05
_SETTLE_S = 0.3  # the peers of a dead rank may fail before its death is on the board
_START_UP_S = 600.0  # importing torch from a network disk, or waiting for other nodes
_START_UP_SILENCE_S = 30.0  # a driver call may hold the interpreter this long
_DEBUG_VARIABLES = ("NCCL_DEBUG", "TORCH_DISTRIBUTED_DEBUG", "TORCH_CPP_LOG_LEVEL")


class RanksFailed(Exception):
    """A rank died, raised or hung. The ranks are gone by the time that this is caught."""

    def __init__(self, finding: Finding, ranks: Sequence[int]) -> None:
        super().__init__(finding.message)
        self.finding, self.ranks = finding, list(ranks)


def run_ranks(job: Job, programs: Mapping[int, Program], ctx: Context) -> list[Measured]:
    """Run the job. Gives every rank's measurements, or none where another process is rank 0."""
    if not hasattr(os, "fork"):
        raise UsageError("ranks can be started on Linux and macOS only")
    placement = job.placement
    with tempfile.TemporaryDirectory(prefix="gpuprobe-ranks-") as path:
        folder = Folder(Path(path))
        folder.job.write_bytes(msgspec.msgpack.encode(job))
        for rank in placement.ranks:
            folder.program(rank).write_bytes(msgspec.msgpack.encode(programs[rank]))
        board.create_board(folder.board, placement.world_size)
        scene = Scene(job, programs, folder, board.open_board(folder.board))
        with _started(job, folder) as starter:
            try:
                _watch(scene, starter, ctx)
            except SystemExit:
                # torchrun ends all ranks once one is lost, and this is the last chance to speak.
                if placement.address:
                    say(f"stopped from outside: {scene.whereabouts(placement.ranks)}")
                raise
        return [
            msgspec.msgpack.decode(folder.measured(rank).read_bytes(), type=Measured)
            for rank in (range(placement.world_size) if 0 in placement.ranks else ())
        ]


@contextlib.contextmanager
def _started(job: Job, folder: Folder) -> Iterator[subprocess.Popen[bytes]]:
    env = dict(os.environ)
    if job.placement.address is None:
        # Local ranks meet through a file and talk over loopback: no port opens to the network.
        names = [name for _, name in socket.if_nameindex()]
        loopback = next((name for name in names if name.startswith("lo")), "lo")
        env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}"}
    with folder.log.open("wb") as log:
        output = 2 if any(name in env for name in _DEBUG_VARIABLES) else log.fileno()
        starter = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.starter", str(folder.path)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
        )
    try:
        yield starter
    finally:
        _end(starter, forked=any(row[board.PID] for row in board.open_board(folder.board)))


def _end(starter: subprocess.Popen[bytes], forked: bool) -> None:
    """Let the starter kill and reap its ranks, then kill whatever is left of its group."""
    try:
        if starter.stdin:
            starter.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            starter.wait(10 if forked else 0)
    finally:
        if starter.returncode != 0:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(starter.pid, signal.SIGKILL)
            starter.wait()


def _watch(scene: Scene, starter: subprocess.Popen[bytes], ctx: Context) -> None:
    job, rows = scene.job, scene.rows
    own = [rows[rank] for rank in job.placement.ranks]
    seen: list[tuple[int, ...]] = []
    beats = [0] * len(rows)
    moved = time.monotonic()
    heard = [moved] * len(rows)
    steps, shown = len(scene.programs[job.placement.ranks[0]].steps), 0
    with ctx.progress("Running ranks", total=steps * job.iterations, unit="steps") as bar:
        while any(row[board.PHASE] != board.DONE for row in own):
            time.sleep(_POLL_S)
            if starter.poll() is not None or any(r[board.ENDED] or r[board.FAILED_NS] for r in own):
                time.sleep(_SETTLE_S)
                raise RanksFailed(*scene.explain_death(starter.poll()))
            now = time.monotonic()
            before, seen = seen, list(map(board.progress, rows))
            moved = now if seen != before else moved
            for rank, row in enumerate(rows):
                if row[board.BEATS] != beats[rank] or not beats[rank]:
                    beats[rank], heard[rank] = row[board.BEATS], now
            silence = [now - when for when in heard]
            if now - moved > _patience(job, own, max(silence[r] for r in job.placement.ranks)):
                raise RanksFailed(*scene.explain_hang(now - moved, silence))
            done = (own[0][board.PASS] - 1) * steps + own[0][board.STEP]
            bar.advance(max(0, done - shown))
            shown = max(shown, done)


def _patience(job: Job, own: Sequence[memoryview], silence_s: float) -> float:
    """`--timeout` is for ops. Start-up gets longer, as long as every rank shows signs of life."""
    starting = any(row[board.PHASE] <= board.CONNECTING for row in own)
    if starting and silence_s < _START_UP_SILENCE_S:
        return max(job.timeout_s, _START_UP_S)
    return job.timeout_s
