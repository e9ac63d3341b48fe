"""`autotune report` on 512 ranks against 51. Each tunes 10 kernels, for 4 keys, over 16 configs."""

from __future__ import annotations

import json
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import GPUPROBE, ROOT, record, run_process, workdir

SAMPLE = ROOT / "tests" / "autotune" / "stored" / "run"


def lines_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def events(sample: list[dict[str, Any]], rank: int) -> Iterator[dict[str, Any]]:
    """The sample's records, multiplied, with times that differ a little between ranks."""
    _, environment, function, kernel, candidates, tuning = sample
    noise = random.Random(rank)
    first = candidates["configs"][0]
    configs = [first | {"config": first["config"] | {"BM": 16 * (i + 1)}} for i in range(16)]
    yield from (environment, function)
    for number in range(0, 20, 2):
        yield kernel | {"id": number, "kernel": f"kernel{number}"}
        yield candidates | {"id": number + 1, "kernel": number, "configs": configs}
        for size in (1000, 1500, 2000, 3000):
            times = [1 + abs(i - 5) / 50 + noise.gauss(0, 0.01) for i in range(16)]
            trials = [{"times_ms": [t, t * 0.99, t * 1.01], "cost_s": 0.2} for t in times]
            outcome = {"winner": times.index(min(times)), "benchmarked": 16, "trials": trials}
            yield tuning | {"candidates": number + 1, "key": {"K": size}, **outcome}


def generate(folder: Path, ranks: int) -> Path:
    shutil.copytree(SAMPLE, folder)
    sample = lines_of(SAMPLE / "autotune_rank0.jsonl")
    header, file, *rest = lines_of(SAMPLE / "job" / "processes" / "rank0.jsonl")
    for rank in range(ranks):
        who = {"label": f"rank{rank}", "rank": rank, "host": f"node{rank // 8}"}
        name = f"autotune_rank{rank}.jsonl"
        for path, records in (
            (name, [sample[0] | who, *events(sample, rank)]),
            (f"job/processes/rank{rank}.jsonl", [header | who, file | {"name": name}, *rest]),
        ):
            (folder / path).write_text("".join(json.dumps(entry) + "\n" for entry in records))
    return folder


def main() -> None:
    with workdir() as home:
        few, many = (
            run_process([*GPUPROBE, "autotune", "report", generate(home / str(n), n), "--json"])
            for n in (51, 512)
        )
    detail = f"{many.cpu_s:.1f} s against {few.cpu_s:.1f} s of CPU"
    record("autotune: report on 512 ranks over 51", many.cpu_s / few.cpu_s, "x", None, 12, detail)
    record("autotune: memory for 512 ranks", many.peak_rss_bytes / 1e9, "GB", at_most=2)


if __name__ == "__main__":
    main()
