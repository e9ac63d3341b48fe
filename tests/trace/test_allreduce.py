import csv
import gzip
import json
import random

import pytest

from gpuprobe import GpuprobeError, Report, Table, write_report
from gpuprobe_trace_prep import convert_allreduce

MEDIAN = "time_stats.all_reduce.median"


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def frozen():
    rows = [
        {
            "tensor_parallel_size": workers,
            "num_tokens": tokens,
            "hidden_dim": 2048,
            "payload_bytes": tokens * 2048 * 2,
            "critical_path_median_ms": workers + tokens / 1000,
        }
        for workers in (2, 4)
        for tokens in (1, *(8 << n for n in range(11)))
    ]
    return {"schema_version": "qwen30_vllm020_allreduce_frozen.v1", "rows": rows}


def test_frozen_rows_are_sorted_and_unrounded(frozen, write, tmp_path):
    frozen["rows"][3]["critical_path_median_ms"] = 0.1 + 0.2
    shuffled = {**frozen, "rows": random.Random(0).sample(frozen["rows"], 24)}
    source, output = write(json.dumps(shuffled)), tmp_path / "all_reduce.csv"
    manifest = convert_allreduce(source, output)
    assert manifest["rows"] == 24
    assert manifest == json.loads((tmp_path / "all_reduce.csv.manifest.json").read_text())
    assert read(output) == [
        {
            "num_workers": str(row["tensor_parallel_size"]),
            "devices_per_node": str(row["tensor_parallel_size"]),
            "collective": "all_reduce",
            "size": str(row["payload_bytes"]),
            MEDIAN: str(row["critical_path_median_ms"]),
        }
        for row in frozen["rows"]
    ]
    with pytest.raises(GpuprobeError, match="already exists"):
        convert_allreduce(source, output)
    assert convert_allreduce(str(source), str(output), force=True) == manifest


def test_the_report_says_what_the_simulators_will_ignore(trace, frozen, write, tmp_path):
    source, output = write(json.dumps(frozen)), tmp_path / "out.csv"
    found = trace("allreduce", source, "--to", output)["found"]
    assert "16 of these 24" in found["trace.sizes_ignored"]["message"]
    assert not found.keys() & {"trace.mean_as_median", "trace.multi_node_unused"}
    found = trace("allreduce", source, "--to", output, "--force", "--devices-per-node=2")["found"]
    assert "12 of 24" in found["trace.multi_node_unused"]["message"]
    trace("verify", source, output)
    output.write_text(output.read_text().replace("2.001", "2.0"))
    trace("verify", source, output, code=1)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("payload_bytes", 1.5),
        ("payload_bytes", None),
        ("tensor_parallel_size", 0),
        ("tensor_parallel_size", True),
        ("critical_path_median_ms", float("nan")),
        ("critical_path_median_ms", -1),
    ],
)
def test_a_bad_row_is_named(refused, frozen, write, tmp_path, field, value):
    frozen["rows"][5][field] = value
    source = write(json.dumps(frozen))
    assert f"rows[5]: {field} is" in refused("allreduce", source, "--to", tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [source]


def test_one_size_is_too_few_to_fit(trace, frozen, write, tmp_path):
    source = write(json.dumps({**frozen, "rows": frozen["rows"][:13]}))
    found = trace("allreduce", source, "--to", tmp_path / "out.csv")["found"]
    assert "for 4 workers" in found["trace.few_sizes"]["message"]


def test_another_schema_is_refused(refused, frozen, write, tmp_path):
    source = write(json.dumps({**frozen, "schema_version": "v2"}))
    assert 'schema_version is "v2"' in refused("allreduce", source, "--to", tmp_path / "out.csv")


def test_nccl_tests(trace, refused, shared_data, samples, frozen, write, tmp_path):
    logs, output = shared_data / "comms/nccl_tests", tmp_path / "out.csv"
    report = trace(
        "allreduce", logs / "nccl_allreduce.log", write(json.dumps(frozen)), "--to", output
    )
    rows = read(output)
    assert report["summary"]["rows"] == len(rows) == 34 + 24
    assert [rows[-1][key] for key in ("num_workers", "size", MEDIAN)] == [
        "8",
        "8589934592",
        "63.896",
    ]
    assert "trace.mean_as_median" in report["found"]
    with gzip.open(samples / "vidur_all_reduce_a100_dgx_slice.csv.gz", "rt") as vidurs_own:
        assert set(rows[0]) < set(next(csv.reader(vidurs_own)))
    for other in ("reduce", "reducescatter", "allgather", "broadcast"):
        error = refused("allreduce", logs / f"nccl_{other}.log", "--to", tmp_path / "no.csv")
        assert "all_reduce_perf" in error


def test_a_comms_bench_report(trace, tmp_path):
    sizes = {
        "op": ["all_reduce", "broadcast", "all_reduce"],
        "size_bytes": [1024, 1024, 2048],
        "time_us": [36.9, 1.0, 40.25],
        "mean_us": [99.0, 99.0, 99.0],
    }
    summary = {"world_size": 4, "ranks_per_node": 4, "device": "cpu"}
    source, output = tmp_path / "bench.json", tmp_path / "out.csv"
    write_report(Report("gpuprobe.comms.bench/1", "", summary, {"sizes": Table(sizes)}), source)
    found = trace("allreduce", source, "--to", output)["found"]
    assert [(row["size"], row[MEDIAN]) for row in read(output)] == [
        ("1024", "0.0369"),
        ("2048", "0.04025"),
    ]
    assert {"trace.doubtful_timings", "trace.other_collectives"} <= found.keys()


@pytest.mark.slow
def test_a_real_comms_bench_run(gpuprobe, trace, tmp_path):
    bench = ["--nproc", 2, "--ops", "all_reduce", "--max-bytes", "64K", "--out", tmp_path / "runs"]
    measured = gpuprobe("comms", "bench", *bench, "--json").json["tables"]["sizes"]
    trace("allreduce", tmp_path / "runs", "--to", tmp_path / "out.csv")
    times = {int(row["size"]): 1000 * float(row[MEDIAN]) for row in read(tmp_path / "out.csv")}
    assert times == pytest.approx({row["size_bytes"]: row["time_us"] for row in measured})
    trace("verify", tmp_path / "runs", tmp_path / "out.csv")
