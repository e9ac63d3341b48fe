"""The digest kernel on one thread, beside a plain read-and-sum of the same memory."""

import os
import time

import numpy as np
from harness import alternate, record, skip

from gpuprobe_weight_check.kernels import cpu

TARGETS = {"avx512": 0.8, "avx2": 0.5, "scalar": None, "numpy": None}


def cpu_seconds(function):
    def timed():
        start = time.thread_time()
        function()
        return time.thread_time() - start

    return timed


def main():
    words = np.random.default_rng(0).integers(0, 2**63, 64 << 20, np.uint64)
    data = words.data.cast("B")
    for path, target in TARGETS.items():
        name = f"weights digest kernel, {path}, of read-and-sum"
        if path not in cpu.PATHS:
            skip(name, "this machine lacks it")
            continue
        os.environ[cpu.VARIABLE] = path
        rivals = {"sum": cpu_seconds(words.sum), "ours": cpu_seconds(lambda: cpu.digest(data))}
        times = alternate(rivals, 11 if target else 3)
        speeds = (
            f"{len(data) / times['ours'] / 1e9:.1f} of {len(data) / times['sum'] / 1e9:.1f} GB/s"
        )
        record(name, times["sum"] / times["ours"], at_least=target, detail=speeds)


if __name__ == "__main__":
    main()
