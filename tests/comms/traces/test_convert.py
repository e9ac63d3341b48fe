"""`comms convert`, and the stored samples of this version's formats."""

import json
from pathlib import Path

import pytest

from gpuprobe_comms_replay.readers import read_trace

STORED = Path(__file__).parent / "stored"
REDUCE = {"comms": "allreduce", "inMsgSize": 4}


def test_the_output_has_the_spellings_that_params_parser_reads(cli, tmp_path, validate_schema):
    lookup = {"compute": "emb_lookup", "count": 2, "direction": "forward", "emb_dim": 64}
    source = [
        {"comms": "init", "pg_id": 3, "global_ranks": [0, 2]},
        {
            **REDUCE,
            "dtype": "int64",
            "worldSize": 4,
            "markerStack": ["a"],
            "startTimeNs": 5,
            "req": 9,
        },
        {"comms": "wait", "req": 9},
        {"comms": "gather", "inMsgSize": 2, "pg_id": 3, "root": 2, "dtype": "fp8_e5m2"},
        {"comms": "alltoallv", "inMsgSize": 8, "outMsgSize": 8},
        {"comms": "send", "inMsgSize": 1, "src_rank": 0, "dst_rank": 1},
        lookup,
    ]
    (tmp_path / "in.json").write_text(json.dumps(source))
    result = cli("comms", "convert", tmp_path / "in.json", "--to", tmp_path / "out.json", "--json")
    assert (result.code, result.json["summary"]["files"]) == (0, 1)
    written = json.loads((tmp_path / "out.json").read_text())

    def message(name, inputs, outputs, dtype="float32", world_size=4, **more):
        sizes = {"in_msg_size": inputs, "out_msg_size": outputs}
        return {"comms": name, **sizes, "dtype": dtype, "world_size": world_size, **more}

    assert written == [
        {"comms": "init", "pg_id": 3, "global_ranks": [0, 2], "world_size": 2},
        message("all_reduce", 4, 4, "long", req=1, startTime_ns=5, markers=["a"]),
        {"comms": "wait", "world_size": 4, "req": 1},
        message("gather", 2, 4, "uint8", 2, torch_dtype="float8_e5m2", pg_id=3, root=2),
        message("all_to_allv", 8, 8, in_split=[], out_split=[]),
        message("send", 1, 1, src_rank=0, dst_rank=1, use_batch=False),
        lookup,
    ]
    validate_schema(written, "comms-param")
    assert read_trace(tmp_path / "out.json").ranks[0].entries[3].op.dtype == "float8_e5m2"


@pytest.mark.parametrize(
    "name",
    [
        "et/allgather_1.0.2.json.gz",
        "kineto/resnet_2gpu_rank0.json.gz",
        "param_basic/commcanary_4rank.json",
    ],
)
def test_converting_twice_changes_nothing(cli, shared_data, tmp_path, validate_schema, name):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    assert cli("comms", "convert", shared_data / "comms" / name, "--to", first).code == 0
    assert cli("comms", "convert", first, "--to", second).code == 0
    assert json.loads(first.read_text()) == json.loads(second.read_text())
    validate_schema(json.loads(first.read_text()), "comms-param")


def test_one_file_is_written_only_for_ranks_that_are_alike(cli, write_ranks, tmp_path):
    folder, to = write_ranks([REDUCE], [{**REDUCE, "inMsgSize": 5}]), tmp_path / "one.json"
    result = cli("comms", "convert", folder, "--to", to)
    assert (result.code, to.exists()) == (2, False) and "--rank" in result.stderr
    assert cli("comms", "convert", folder, "--to", to, "--rank", 1).code == 0
    assert json.loads(to.read_text())[0]["in_msg_size"] == 5
    assert (
        "has no rank 2"
        in cli("comms", "convert", folder, "--to", to, "--rank", 2, "--force").stderr
    )


def test_nothing_is_replaced_without_force_and_never_an_input(cli, write_ranks, tmp_path):
    folder = write_ranks([REDUCE], [REDUCE])
    earlier = write_ranks([], [], [], name="earlier")
    (earlier / "notes.txt").write_text("mine")
    assert "--force" in cli("comms", "convert", folder, "--to", earlier).stderr
    assert (earlier / "0.json").read_text() == "[]"
    assert cli("comms", "convert", folder, "--to", earlier, "--force").code == 0
    assert sorted(path.name for path in earlier.iterdir()) == ["0.json", "1.json", "notes.txt"]
    for to in (folder, folder / "1.json"):
        assert "is an input" in cli("comms", "convert", folder, "--to", to, "--force").stderr
    assert json.loads((folder / "1.json").read_text()) == [REDUCE]


@pytest.mark.parametrize("name", ["recording-1", "param-1"])
def test_stored_samples_still_open(check, validate_schema, name):
    assert check(STORED / name)["summary"]["status"] == "healthy"
    entries = [e for e in read_trace(STORED / name).ranks[1].entries if e.op.kind != "init"]
    assert (entries[1].op.reduce_op, entries[12].op.out_splits) == ("max", (4, 8, 12))
    for file in (STORED / name).iterdir():
        if name == "param-1":
            validate_schema(json.loads(file.read_text()), "comms-param")
        else:
            validate_schema(list(map(json.loads, file.read_text().splitlines())), "comms-events")
