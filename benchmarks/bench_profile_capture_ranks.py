"""The report of `profile run` for 512 ranks against 51, workbooks included."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

from harness import GPUPROBE, Usage, record, run_process, workdir

JOB = """
import torch
from torch import nn
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 2))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(9):
    model(torch.ones(2, 8, 32)).sum().backward()
    optimizer.step()
"""


def generate(real: Path, folder: Path, ranks: int) -> None:
    """Copy a real rank's raw files to every rank, eight a host."""
    shutil.copytree(real, folder)
    trace = (real / "trace_rank0.json").read_text()
    header, *entries = (real / "job" / "processes" / "rank0.jsonl").read_text().splitlines()
    alone = '"rank": 0, "world_size": 1,'
    if alone not in trace:
        raise RuntimeError("the trace has no distributedInfo")
    for rank in range(ranks):
        label = f"rank{rank}"
        text = trace.replace(alone, f'"rank": {rank}, "world_size": {ranks},')
        text = text.replace('"pg_size": 1,', f'"pg_size": {ranks},')
        (folder / f"trace_{label}.json").write_text(text)
        who = {"label": label, "rank": rank, "world_size": ranks, "host": f"node{rank // 8}"}
        lines = [
            json.dumps(json.loads(header) | who),
            *(e.replace("rank0", label) for e in entries),
        ]
        (folder / "job" / "processes" / f"{label}.jsonl").write_text("\n".join(lines) + "\n")
    for path in (folder / "job" / "parents").glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"files": {}}))


def report(real: Path, folder: Path, ranks: int) -> Usage:
    generate(real, folder, ranks)
    usage = run_process([*GPUPROBE, "show", folder, "--json"], ok=(0,))
    found = json.loads(usage.stdout)["summary"]["ranks"], len(list(folder.glob("ops_*.xlsx")))
    if found != (ranks, ranks):
        raise RuntimeError(f"{found} ranks and workbooks, not {ranks}")
    shutil.rmtree(folder)
    return usage


def main() -> None:
    with workdir() as home:
        run = ["profile", "run", "--raw-only", "--out", home / "real"]
        run_process([*GPUPROBE, *run, "--", sys.executable, "-c", JOB], ok=(0,))
        (real,) = (home / "real").glob("2*")
        size = (real / "trace_rank0.json").stat().st_size
        few, many = (report(real, home / f"ranks{ranks}", ranks) for ranks in (51, 512))
    detail = f"{many.wall_s:.1f} s against {few.wall_s:.1f} s, traces of {size / 1e6:.1f} MB"
    ratio = many.wall_s / few.wall_s
    record("profile run report: 512 ranks against 51", ratio, at_most=12, detail=detail)
    peak = many.peak_rss_bytes / 1e9
    record(
        "profile run report: memory for 512 ranks", peak, "GB", at_most=2, detail="largest process"
    )


if __name__ == "__main__":
    main()
