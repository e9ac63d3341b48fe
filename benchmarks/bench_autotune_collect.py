"""`collect_autotune_configs` against the import of transformers, in a new process each time."""

from __future__ import annotations

import json
import statistics
import sys

from harness import record, run_process

PROGRAM = """
import json, time
start = time.process_time()
{statement}
imported = time.process_time() - start

from gpuprobe_autotune_report import collect_autotune_configs
{kernel}
start = time.process_time()
rows = collect_autotune_configs()
print(json.dumps([time.process_time() - start, imported, len(rows)]))
"""
TUNED = """
from gpuprobe_autotune_report.kernels.matmul import matmul_kernel
matmul_kernel.cache[64, 64, 64] = matmul_kernel.configs[0]
"""


def main() -> None:
    # A bare `import transformers` is lazy, so it is the harder limit.
    for statement, kernel in (
        ("import transformers", ""),
        ("import torch, transformers", TUNED),
        ("from transformers import Trainer", TUNED),
    ):
        argv = [sys.executable, "-P", "-c", PROGRAM.format(statement=statement, kernel=kernel)]
        runs = [json.loads(run_process(argv, ok=(0,)).stdout) for _ in range(3)]
        collected, imported, rows = map(statistics.median, zip(*runs, strict=True))
        detail = f"{collected * 1e3:.0f} ms against {imported:.2f} s of CPU; {rows} found"
        name = f"autotune: collection over `{statement}`"
        record(name, collected / imported, at_most=0.1, detail=detail)


if __name__ == "__main__":
    main()
