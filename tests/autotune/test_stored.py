"""Files that version 0.1.0 wrote must always open."""

import json
import shutil
import sys
from pathlib import Path

STORED = Path(__file__).parent / "stored"


def test_stored_and_fresh_events_follow_the_schema(validate_schema, tuned):
    for folder in (STORED / "run", tuned.folder):
        lines = (folder / "autotune_rank0.jsonl").read_text().splitlines()
        for record in {json.loads(line).get("origin", line[:24]): line for line in lines}.values():
            validate_schema(json.loads(record), "autotune-events")


def test_the_stored_run_gives_the_stored_pins(cli, validate_schema, tmp_path):
    validate_schema(json.loads((STORED / "pins.json").read_text()), "autotune-pins")
    assert cli("autotune", "pin", STORED / "run", "--to", tmp_path / "pins.json").code == 0
    assert (tmp_path / "pins.json").read_text() == (STORED / "pins.json").read_text()
    (row,) = cli("autotune", "report", STORED / "pins.json", "--json").json["tables"]["configs"]
    assert (row["kernel"], row["key"]["K"], row["config"]["BM"]) == ("mm", 1024, 32)


def test_the_stored_digest_is_that_of_the_same_kernel_today(on_ada):
    """A change to the digest would make every user's pins stale."""
    digest = json.loads((STORED / "pins.json").read_text())["kernels"][0]["source_sha256"]
    assert digest in (on_ada.folder / "autotune_rank0.jsonl").read_text()


def test_the_stored_run_compiles(cli):
    options = "--target=sm_89", "--winners-only", "--no-cache", "--python", sys.executable, "--json"
    (row,) = cli("autotune", "fit", STORED / "run", *options).json["tables"]["fit"]
    assert row["fits"]


def test_events_of_a_newer_version_say_so(cli, tmp_path):
    events = shutil.copytree(STORED / "run", tmp_path / "run") / "autotune_rank0.jsonl"
    events.write_text(events.read_text().replace("events/1", "events/2") + '{"type": "new"}\n')
    result = cli("autotune", "report", tmp_path / "run")
    assert result.code == 2
    assert "gpuprobe.autotune.events/2" in result.stderr
    assert "Upgrade gpuprobe" in result.stderr
