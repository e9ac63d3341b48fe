import hashlib
import json

import pytest


@pytest.fixture
def files(prepare, write, bailian, tmp_path):
    source = write(bailian)
    prepare(source, "frontier")
    return source, tmp_path / "out.frontier", tmp_path / "out.frontier.manifest.json"


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("0.25,48,6,11,3|4|5\n", "", "requests"),
        ("2.5,", "2.500001,", "arrival times"),
        (",70,", ",69,", "input tokens"),
        (",48,6,", ",48,7,", "output tokens"),
        (",9,11,", ",9,10,", "sessions"),
        ("8,10,0|1|6|7", "8,10,0|1|6|77", "prefix reuse"),
        ("block_hash_ids", "other", "prefix reuse"),
        ("3|4|5", "3|1|6", "output rows"),  # Bailian's raw ids, which would hit wrongly.
        ("5,10,0|1\n", "5,10,0|1|2\n", "output rows"),  # A partial block, on which Frontier hangs.
        (",64,", ",sixty,", "output rows"),
    ],
)
def test_a_loss_fails_even_under_a_matching_hash(trace, files, old, new, check):
    source, output, manifest = files
    assert old in output.read_text()
    output.write_text(output.read_text().replace(old, new))
    document = json.loads(manifest.read_text())
    document["output"]["sha256"] = hashlib.sha256(output.read_bytes()).hexdigest()
    manifest.write_text(json.dumps(document))
    report = trace("verify", source, output, code=1)
    assert check in [each["name"] for each in report["checks"] if not each["passed"]]


def test_a_swap_that_keeps_every_total_fails(trace, files):
    source, output, _ = files
    output.write_text(output.read_text().replace(",40,5,", ",40,6,").replace(",48,6,", ",48,5,"))
    assert (
        "request 1 has 6"
        in trace("verify", source, output, code=1)["found"]["trace.loss"]["message"]
    )


def test_a_file_saved_again_has_lost_nothing(trace, files):
    source, output, _ = files
    output.write_bytes(output.read_bytes().replace(b"\n", b"\r\n").replace(b"0|1", b"50|51"))
    assert trace("verify", source, output)["found"]["trace.file_changed"]["severity"] == "warning"
    trace("verify", source, output, "--fail-on", "trace.file_changed", code=1)


def test_another_input_fails(trace, files, write, bailian):
    bailian[0]["output_length"] += 1
    trace("verify", write(bailian, "other"), files[1], code=1)


def test_without_a_manifest_no_option_explains_anything(trace, prepare, files, tmp_path):
    source, output, manifest = files
    manifest.unlink()
    assert "trace.no_manifest" in trace("verify", source, output)["found"]
    prepare(source, "frontier", "--limit=4")
    moved = manifest.rename(tmp_path / "moved.json")
    trace("verify", source, output, code=1)
    trace("verify", source, output, "--manifest", moved)


def test_another_tools_conversion(trace, samples):
    trace("verify", samples / "azure_2023_code.csv.gz", samples / "vidur_splitwise_code.csv.gz")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("manifest/1", "manifest/2", "Upgrade"),
        ('"limit": null', '"limit": "x"', "limit"),
        ('"limit": null', '"limit": -1', "limit"),
        ('"options"', '"other"', "options"),
    ],
)
def test_a_manifest_that_cannot_be_read(refused, files, old, new, message):
    source, output, manifest = files
    manifest.write_text(manifest.read_text().replace(old, new))
    assert message in refused("verify", source, output)
