"""The job that the manual's commands call train.py. FAULT plants what a gate must catch."""

import os
import time

import torch
import torch.distributed as dist
import triton
import triton.language as tl

FAULT = os.environ.get("FAULT")


def time_once(call, **_):
    """Triton's interpreter has no benchmarker of its own."""
    start = time.perf_counter()
    call()
    return [(time.perf_counter() - start) * 1e3] * 3


@triton.autotune([triton.Config({"BLOCK": b}) for b in (32, 64)], key=["n"], do_bench=time_once)
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 1.0, mask=offsets < n)


size = 128 if FAULT == "new key" else 64
inputs = torch.zeros(size)
fill[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](inputs, size)

if "RANK" in os.environ:
    dist.init_process_group("gloo")
weight = torch.nn.Linear(size, 8)
# No optimizer: making one imports torch's compiler, which doubles the start-up.
for _ in range(int(os.environ.get("STEPS", 18))):
    weight(inputs).sum().backward()
    if dist.is_initialized():
        odd = FAULT == "reduce op" and dist.get_rank() == 1
        dist.all_reduce(weight.weight.grad, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)
    # Sleeping makes a step's time the same on a busy machine.
    time.sleep(0.3 if FAULT == "slow" else 0.1)
    weight.zero_grad()
if dist.is_initialized():
    dist.destroy_process_group()
    time.sleep(0.3)
