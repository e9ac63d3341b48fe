"""What `profile run` costs the job: its pause, and its speed outside the window and while idle."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path

from harness import GPUPROBE, record, run_process, workdir

# 3 steps of this make about 100,000 events. It prints its longest gap between two steps.
PAUSE_JOB = """
import sys, time, torch
layer, x = torch.nn.Linear(8, 8), torch.ones(8, 8)
optimizer = torch.optim.SGD(layer.parameters())
def work():
    for _ in range(4760):
        (x @ x).relu()
    layer(x).sum().backward()
if sys.argv[1] == "torch":
    with torch.profiler.profile() as profile:
        for _ in range(3):
            work()
            optimizer.step()
        start = time.perf_counter()
    profile.export_chrome_trace(sys.argv[2])
    profile.key_averages()
    print(time.perf_counter() - start)
else:
    pauses = []
    for _ in range(9):
        work()
        start = time.perf_counter()
        optimizer.step()
        pauses.append(time.perf_counter() - start)
    print(pauses[7], file=open(sys.argv[2], "w"))
"""

# Two processes differ by more than 1% even when both run alone. So one process takes turns with
# the hooks and with torch's own methods put back, and adds what other threads used meanwhile.
SPEED_JOB = """
import json, statistics, sys, time, torch
from torch import nn
width = int(sys.argv[2])
layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
model, x = nn.TransformerEncoder(layer, 2), torch.ones(2, 16, width)
if sys.argv[1] == "train":
    optimizer = torch.optim.AdamW(model.parameters())
    hooks = [(nn.Module, "__call__"), (torch.optim.AdamW, "step")]
    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
else:
    hooks = [(nn.Module, "__call__")]
    step = torch.no_grad()(lambda: model(x))
hooked = [getattr(*hook) for hook in hooks]
assert all("_gpuprobe_runtime" in method.__code__.co_filename for method in hooked)
def timed(methods):
    for hook, method in zip(hooks, methods):
        setattr(*hook, method)
    step()
    start = time.thread_time()
    for _ in range(4):
        step()
    return time.thread_time() - start
for _ in range(30):
    step()
time.sleep(1)
plain, ratios, seconds = [method.__wrapped__ for method in hooked], [], []
began, others = time.perf_counter(), time.process_time() - time.thread_time()
while time.perf_counter() - began < 8:
    a, b, c, d = timed(hooked), timed(plain), timed(plain), timed(hooked)
    ratios.append((a + d) / (b + c))
    seconds.append((b + c) / 8)
share = (time.process_time() - time.thread_time() - others) / (time.perf_counter() - began)
figures = [statistics.median(ratios) - 1, share, statistics.median(seconds)]
json.dump(figures, open(sys.argv[3], "w"))
"""


def profiled(folder: Path, options: list[str], job: str, *arguments: object) -> None:
    command = [sys.executable, "-c", job, *arguments]
    run = ["profile", "run", "--raw-only", "--out", folder, *options]
    run_process([*GPUPROBE, *run, "--", *command], ok=(0,))


def pause(folder: Path) -> None:
    ours, peer = [], []
    for _ in range(2):
        profiled(folder, [], PAUSE_JOB, "ours", folder / "pause")
        ours.append(float((folder / "pause").read_text()))
        alone = [sys.executable, "-c", PAUSE_JOB, "torch", folder / "peer.json"]
        peer.append(float(run_process(alone, ok=(0,)).stdout))
    events = next(folder.glob("*/trace_rank0.json")).read_bytes().count(b'"ph": "X"')
    ours_s, peer_s = statistics.median(ours), statistics.median(peer)
    detail = f"{events:,} events: {ours_s:.2f} s against {peer_s:.2f} s"
    name = "profile run: pause, shorter than stop + export + key_averages()"
    record(name, peer_s / ours_s, at_least=5, detail=detail)


def speed(folder: Path, name: str, options: list[str], kind: str, limit: float) -> None:
    # A small model, whose time is nearly all Python and dispatch, as on a launch-bound GPU.
    profiled(folder, options, SPEED_JOB, kind, 64, folder / "speed")
    hooks, threads, step_s = json.loads((folder / "speed").read_text())
    detail = f"hooks {hooks:.2%}, background thread {threads:.2%}, steps of {step_s * 1e3:.2f} ms"
    record(name, 100 * (hooks + threads), "%", at_most=limit, detail=detail)


def main() -> None:
    with workdir() as folder:
        pause(folder)
        speed(folder, "profile run: cost outside the window, training", [], "train", 2)
        speed(folder, "profile run: cost outside the window, inference", [], "infer", 2)
        speed(folder, "profile run --on-demand: cost while idle", ["--on-demand"], "infer", 1)


if __name__ == "__main__":
    main()
