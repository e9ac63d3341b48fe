"""Run scenarios as jobs of forked gloo ranks, so that torch is imported once for all of them.

usage: many.py FOLDER SCENARIO...   Each job's pids go to FOLDER/pids.json.
"""

import datetime
import json
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import scenarios
import torch.distributed as dist


def run_rank(name, rank, size, folder):
    timeout = datetime.timedelta(seconds=300)
    store = f"file://{folder}/{name}.store"
    dist.init_process_group("gloo", store, timeout, world_size=size, rank=rank)
    scenarios.FOLDER, scenarios.NAME = folder, name
    getattr(scenarios, name)(rank)
    time.sleep(0.3)  # gloo may abort when a peer leaves right after a collective


def start(name, size, folder):
    pids = []
    for rank in range(size):
        if pid := os.fork():
            pids.append(pid)
            continue
        try:
            run_rank(name, rank, size, folder)
        except Exception as error:
            traceback.print_exc()
            sys.last_value = error
            os._exit(1)
        os._exit(0)
    return pids


def main(folder, *names):
    warnings.simplefilter("ignore", FutureWarning)
    folder = Path(folder)
    if any(name in scenarios.NEED_DYNAMO for name in names):
        scenarios.import_parallel_apis()
    jobs = {name: start(name, scenarios.SIZES.get(name, 3), folder) for name in names}
    (folder / "pids.json").write_text(json.dumps(jobs))
    alive = {pid: (name, rank) for name, pids in jobs.items() for rank, pid in enumerate(pids)}
    failed = []
    while not all((folder / f"{name}.{rank}.stuck").exists() for name, rank in alive.values()):
        pid, status = os.waitpid(-1, os.WNOHANG)
        name, _ = alive.pop(pid, (None, None))
        failed += [name] if status and name not in scenarios.MAY_FAIL else []
        time.sleep(0 if pid else 0.05)
    time.sleep(3 if alive else 0)
    for pid in alive:
        os.kill(pid, signal.SIGSTOP)  # so that none sees another die
    for pid in alive:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    sys.exit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
