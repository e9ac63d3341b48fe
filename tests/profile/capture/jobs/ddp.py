"""Data-parallel training on gloo, under torchrun or, given `spawn`, started by this script.

It runs until a file named `stop` exists, or for the number of steps in STEPS.
"""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist


def train(rank=None):
    model = torch.nn.Linear(8, 8)  # Before the process has a rank.
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    for step in itertools.count(1):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        stop = torch.tensor(float(os.path.exists("stop") or str(step) == os.environ.get("STEPS")))
        dist.all_reduce(stop)
        if stop:
            break
        open(f"ready{dist.get_rank()}", "w").close()
        time.sleep(0.02)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.ones(4).sum()
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train()
