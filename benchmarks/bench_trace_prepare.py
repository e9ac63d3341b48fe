"""Memory and scaling of `trace prepare`, which includes reading its output back."""

from __future__ import annotations

import json
import statistics
from pathlib import Path

from harness import GPUPROBE, Usage, record, run_process, workdir
from trace_data import write_sessions

REQUESTS = 1_000_000


def prepare(trace: Path, requests: int) -> Usage:
    options = ["--format", "frontier", "--to", trace.with_suffix(".csv"), "--force", "--json"]
    usage = run_process([*GPUPROBE, "trace", "prepare", trace, *options], ok=[0])
    if json.loads(usage.stdout)["summary"]["requests"] != requests:
        raise SystemExit("requests were lost")
    return usage


def main() -> None:
    with workdir() as folder:
        small, large = folder / "small.jsonl", folder / "large.jsonl"
        shape = {"system_blocks": 51, "turn_blocks": 10, "turns": 9}
        write_sessions(small, REQUESTS // 10, **shape)
        references, distinct = write_sessions(large, REQUESTS, **shape)
        before = prepare(small, REQUESTS // 10)
        whole = prepare(large, REQUESTS)
        tenth = statistics.mean([before.wall_s, prepare(small, REQUESTS // 10).wall_s])
    size = f"{REQUESTS:,} requests, {references:,} references, {distinct:,} distinct"
    record("trace prepare: peak memory", whole.peak_rss_bytes / 1e9, "GB", at_most=2, detail=size)
    times = f"{whole.wall_s:.1f} s and {tenth:.1f} s"
    record("trace prepare: time / that of a tenth", whole.wall_s / tenth, at_most=12, detail=times)


if __name__ == "__main__":
    main()
