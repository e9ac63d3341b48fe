"""Files that the first release wrote must stay readable."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent.parent / "stored"


@pytest.mark.parametrize("name", ["request", "standby"])
def test_control_files_fit_their_schemas(validate_schema, name):
    validate_schema(json.loads((STORED / f"{name}.json").read_text()), f"profile-{name}")


def test_trace_header_and_window_notes_fit_the_schema(validate_schema):
    trace = json.loads(gzip.decompress((STORED / "run" / "trace_rank0.json.gz").read_bytes()))
    validate_schema(trace["gpuprobe"], "profile-window")
    lines = (STORED / "run" / "job" / "processes" / "rank0.jsonl").read_text().splitlines()
    notes = [entry["data"] for entry in map(json.loads, lines) if entry.get("kind") == "window"]
    assert notes
    for note in notes:
        validate_schema(note, "profile-window")


def test_raw_run_is_reported_without_torch_and_serves_as_a_baseline(
    cli, imported_modules, tmp_path
):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    assert "torch" not in imported_modules("show", run)
    report = cli("show", run, "--json").json
    assert report["summary"]["covered"] == "3 calls of Linear (5 to 7) in rank 0"
    assert [row["count"] for row in report["tables"]["ops"] if row["name"] == "aten::addmm"] == [3]
    assert (run / "ops_rank0.xlsx").is_file()
    assert cli("profile", "diff", run / "report.json", run, "--fail-above", "10%").code == 0
