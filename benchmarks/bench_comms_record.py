"""What `comms record` adds to a DDP step of distilgpt2, on two gloo ranks.

A plain and a recorded job are alive together and take turns, a step each, so that both meet the
same noise. A step's noise is still larger than the recorder's cost, so that cost is also measured
directly, on many tiny all-reduces, and multiplied by the collectives of a step.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path

from harness import GPUPROBE, record, workdir

MODEL = "distilbert/distilgpt2"
BATCH, TOKENS, WARM_UP, STEPS, TINY_OPS = 2, 64, 2, 60, 300
# glibc then keeps its memory. Faulting in each step's gradients anew is most of a step's noise.
QUIET = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


def work(address: str) -> None:
    """A rank. It does what the benchmark asks for, and answers with the time."""
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL))
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-5)
    tokens, tiny = torch.randint(50_000, (BATCH, TOKENS)), torch.zeros(1)
    with Client(address) as benchmark:
        while (task := benchmark.recv()) != "stop":
            if task == "step":
                start = time.perf_counter()
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                benchmark.send(time.perf_counter() - start)
            else:
                start = time.thread_time()
                for _ in range(TINY_OPS):
                    dist.all_reduce(tiny)
                benchmark.send((time.thread_time() - start) / TINY_OPS)
    time.sleep(0.3)
    dist.destroy_process_group()


class Job:
    def __init__(self, prefix: list[object], address: Path) -> None:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        argv = [*prefix, *torchrun, "--nproc-per-node", 2, __file__, address]
        self._listener = Listener(str(address), backlog=2)
        self._process = subprocess.Popen(
            list(map(str, argv)), env=os.environ | QUIET, stdout=subprocess.PIPE
        )
        self._ranks: list[Connection] = []

    def time(self, task: str) -> float:
        self._ranks = self._ranks or [self._listener.accept() for _ in range(2)]
        for rank in self._ranks:
            rank.send(task)
        return float(max(rank.recv() for rank in self._ranks))

    def stop(self) -> bytes:
        for rank in self._ranks:
            rank.send("stop")
        self._listener.close()
        return self._process.communicate()[0]


def in_turns(plain: Job, recorded: Job, task: str, rounds: int) -> list[tuple[float, float]]:
    pairs = []
    for turn in range(rounds):
        order = (plain, recorded) if turn % 2 else (recorded, plain)
        times = {job: job.time(task) for job in order}
        pairs.append((times[plain], times[recorded]))
    return pairs


def main() -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    with workdir() as folder:
        plain = Job([], folder / "plain")
        recorded = Job(
            [*GPUPROBE, "comms", "record", "--json", "--out", folder, "--"], folder / "r"
        )
        steps = in_turns(plain, recorded, "step", WARM_UP + STEPS)[WARM_UP:]
        tiny = in_turns(plain, recorded, "tiny", 6)
        plain.stop()
        report = json.loads(recorded.stop())
    if report["summary"]["status"] != "healthy":
        raise RuntimeError(report["title"])
    calls = sum(row["calls"] for row in report["tables"]["sources"] if row["via"] == "backward")
    per_step = calls / 2 / (WARM_UP + STEPS)
    step_s = statistics.median(alone for alone, _ in steps)
    slowdowns = [100 * (ours / alone - 1) for alone, ours in steps]
    low, middle, high = statistics.quantiles(slowdowns)
    detail = f"a step of {step_s:.2f} s; quartiles {low:+.1f}% and {high:+.1f}%"
    record("comms record, distilgpt2 DDP step", middle, "% slower", at_most=2, detail=detail)
    cost_s = statistics.median(ours - alone for alone, ours in tiny)
    detail = f"{cost_s * 1e6:.0f} us of CPU a collective, {per_step:.0f} collectives a step"
    share = 100 * cost_s * per_step / step_s
    record("comms record, recorder's CPU time", share, "% of a step", at_most=2, detail=detail)


if __name__ == "__main__":
    work(sys.argv[1]) if sys.argv[1:] else main()
