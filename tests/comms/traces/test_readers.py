"""Every reader: the public samples against their independent counts, and small files of ours."""

import gzip
import json
from collections import defaultdict

import pytest

from gpuprobe import InputError
from gpuprobe_comms_replay.model import Gemm
from gpuprobe_comms_replay.readers import read_trace, read_traces

SAMPLES = [
    "et/allgather_1.0.2.json.gz",
    *(f"et/dlrm_8rank_1.0.1/dlrm_eg_{rank}.json.gz" for rank in range(8)),
    "et/resnet_1gpu_1.0.3.json.gz",
    "et/resnet_1gpu_1.1.1.json.gz",
    "et/resnet_2gpu_rank1_1.1.0.json.gz",
    "kineto/resnet_1gpu_pgid.json.gz",
    "kineto/resnet_2gpu_rank0.json.gz",
    "flight_recorder/gpu_error_1st",
    "flight_recorder/lock_gil_1st",
    "param_basic/commcanary_4rank.json",
    "nccl_log/rccl_8rank_excerpt.log",
]


def totals(trace, name=lambda op: op.written):
    found = defaultdict(lambda: {"count": 0, "in_elems": 0, "out_elems": 0})
    for op in (entry.op for held in trace.ranks.values() for entry in held.entries):
        if op.kind != "compute":
            found[name(op)]["count"] += 1
            found[name(op)]["in_elems"] += op.in_elems
            found[name(op)]["out_elems"] += op.out_elems
    return found


@pytest.mark.parametrize("name", SAMPLES)
def test_public_samples_match_their_counts(shared_data, name):
    expected = json.loads((shared_data / "comms/expected.json").read_text())[name]
    trace = read_trace(shared_data / "comms" / name)
    assert totals(trace) == {op.removeprefix("nccl:"): n for op, n in expected["ops"].items()}
    assert trace.format == expected["format"].removesuffix("_basic")
    assert trace.world_size == expected.get("world_size", trace.world_size)
    if "entries_per_rank" in expected:
        assert [len(held.entries) for held in trace.ranks.values()] == expected["entries_per_rank"]


def test_the_dlrm_step_is_healthy_also_after_convert(cli, check, shared_data, tmp_path):
    source = shared_data / "comms/et/dlrm_8rank_1.0.1"
    assert check(source)["summary"]["status"] == "healthy"
    assert cli("comms", "convert", source, "--to", tmp_path / "dlrm").code == 0
    assert check(tmp_path / "dlrm")["summary"]["status"] == "healthy"
    before, after = (totals(read_trace(p), lambda op: op.name) for p in (source, tmp_path / "dlrm"))
    assert before == after


def test_a_fault_planted_in_the_dlrm_step(check, shared_data, tmp_path):
    for file in (shared_data / "comms/et/dlrm_8rank_1.0.1").iterdir():
        text = gzip.decompress(file.read_bytes())
        (tmp_path / file.stem).write_bytes(
            text.replace(b"394241", b"7") if "_5" in file.name else text
        )
    report = check(tmp_path)
    assert (report["codes"], report["summary"]["culprit_ranks"]) == (["comms.size_mismatch"], [5])


def test_an_execution_trace_gives_rank_waits_and_markers(shared_data):
    trace = read_trace(shared_data / "comms/et/resnet_2gpu_rank1_1.1.0.json.gz")
    assert (list(trace.ranks), trace.world_size) == ([1], 2)
    first, second, *waits = trace.ranks[1].entries[:4]
    assert (first.op.root, second.op.dtype, [w.waits_for for w in waits]) == (0, "int64", [0, 1])
    assert first.markers == ("ProfilerStep#4", "## forward ##", "DistributedDataParallel.forward")


def test_a_kineto_trace_is_timed_by_its_kernels(shared_data):
    held = read_trace(shared_data / "comms/kineto/resnet_2gpu_rank0.json.gz").ranks[0].entries
    assert (held[0].duration_ns, held[1].start_ns) == (30_975, pytest.approx(2_604_599, abs=2))
    assert [entry.waits_for for entry in held[2:4]] == [0, 1]
    assert "## backward ##" in held[4].markers


def test_a_kineto_trace_with_no_sizes_says_how_to_record(cli, shared_data):
    result = cli("comms", "check", shared_data / "comms/kineto/dlrm_rank0_no_metadata.json.gz")
    assert result.code == 2
    assert "13 collectives have no name" in result.stderr and "comms record" in result.stderr


def kineto(rank, *calls):
    events = [
        {"ph": "X", "cat": "cpu_op", "name": "record_param_comms", "ts": ts, "dur": 1, "args": args}
        for ts, args in enumerate(calls)
    ]
    return json.dumps({"distributedInfo": {"rank": rank, "world_size": 4}, "traceEvents": events})


def test_kineto_splits_count_rows_and_peers_are_group_local(tmp_path):
    common = {"dtype": "BFloat16", "In msg nelems": 30, "Out msg nelems": 30, "Group size": 2}
    common |= {"Process Group Name": "7", "Process Group Ranks": "[1, 3]"}
    splits = {"In split size": "[1, 2]", "Out split size": "[1, 2]"}
    calls = [
        {"Collective name": "all_to_allv", **splits},
        {"Collective name": "send", "Dst Rank": 1},
    ]
    (tmp_path / "t.json").write_text(kineto(1, *(common | call for call in calls)))
    exchange, send = (entry.op for entry in read_trace(tmp_path / "t.json").ranks[1].entries)
    assert (exchange.in_splits, exchange.dtype, send.src, send.dst) == ((10, 20), "bfloat16", 1, 3)


def test_profiled_windows_are_jobs_of_their_own(tmp_path):
    for window in (1, 2):
        for rank in range(4):
            call = {"Collective name": "allreduce", "In msg nelems": window, "Group size": 4}
            (tmp_path / f"r{rank}.{window}.pt.trace.json").write_text(kineto(rank, call))
    sizes = [{r.entries[0].op.in_elems for r in t.ranks.values()} for t in read_traces(tmp_path)]
    assert sizes == [{1}, {2}]


def nccl_log(last_count=8):
    """Four ranks on two hosts; each host also has a communicator of its own."""
    lines = ["starting the job"]
    for rank in (2, 0, 3, 1):
        start = (
            f"[2026-01-02 10:00:00] node{rank // 2}:{50 + rank}:{50 + rank} [{rank % 2}] NCCL INFO"
        )
        world, local = f"0xa{rank}", f"0xb{rank}"
        call = "opCount 0 sendbuff 0x1 recvbuff 0x2 count {} datatype {} op {} root {} comm {} [nranks={}] stream 0x9"  # noqa: E501
        lines += [
            f"{start} ncclCommInitRank comm {world} rank {rank} nranks 4 cudaDev 0 busId 1 commId 0x77 - Init COMPLETE",  # noqa: E501
            f"{start} ncclCommSplit comm {local} rank {rank % 2} nranks 2 cudaDev 0 busId 1 parent {world} splitCount 1 color {rank // 2} key 0 - Init COMPLETE",  # noqa: E501
            f"{start} AllGather: " + call.format(5, 9, 0, 0, world, 4),
            f"{start} Broadcast: " + call.format(3, 4, 0, 1, local, 2),
            f"{start} {'Recv' if rank % 2 else 'Send'}: "
            + call.format(2, 7, 0, 1 - rank % 2, local, 2),
            f"{start} AllReduce: " + call.format(last_count if rank == 3 else 8, 7, 2, 0, world, 4),
        ]  # fmt: skip
    return "\n".join(lines) + "\n"


def test_an_nccl_log_is_tied_together_by_its_init_lines(check, tmp_path):
    (tmp_path / "job.log").write_text(nccl_log())
    trace = read_trace(tmp_path / "job.log")
    gather, broadcast, send, reduce = (entry.op for entry in trace.ranks[2].entries)
    assert (gather.in_elems, gather.out_elems, gather.dtype) == (5, 20, "bfloat16")
    assert (trace.members(broadcast.group), broadcast.root) == ((2, 3), 3)
    assert (send.kind, send.dst, reduce.reduce_op) == ("send", 3, "max")
    assert check(tmp_path / "job.log")["summary"]["status"] == "healthy"
    (tmp_path / "job.log").write_text(nccl_log(last_count=9))
    assert "rank 3 (on node1) issues all_reduce of 9" in check(tmp_path / "job.log")["text"]


def param(tmp_path, *entries):
    (tmp_path / "t.json").write_text(json.dumps(entries))
    return read_trace(tmp_path / "t.json").ranks[0].entries


@pytest.mark.parametrize(
    "keys",
    [
        "in_msg_size out_msg_size in_split out_split world_size markers startTime_ns",
        "inMsgSize outMsgSize inSplit outSplit worldSize markerStack startTimeNs",
        "in_msg_size outMsgSize inSplit out_split world_size marker_stack startTime_ns",
    ],
)
def test_spellings_of_keys(tmp_path, keys):
    values = dict(zip(keys.split(), [3, 7, [1, 2], [3, 4], 2, ["step"], 50], strict=True))
    (entry,) = param(tmp_path, {"comms": "All_To_Allv", "dtype": "Int", "seqnum": 9, **values})
    op = entry.op
    assert (op.name, op.in_elems, op.out_elems, op.dtype) == ("all_to_allv", 3, 7, "int32")
    assert (op.in_splits, op.out_splits, op.group_size) == ((1, 2), (3, 4), 2)
    assert (entry.markers, entry.start_ns) == (("step",), 50)


def test_spellings_may_differ_within_a_file(tmp_path):
    first = {"comms": "allreduce", "in_msg_size": 4.0, "markers": "a"}
    held = param(tmp_path, first, {"comms": "AllReduce", "inMsgSize": "5", "markerStack": ["b"]})
    assert [(e.op.out_elems, e.op.dtype, e.markers) for e in held] == [
        (4, "float32", ("a",)),
        (5, "float32", ("b",)),
    ]


def test_spellings_of_ops_and_dtypes(tmp_path):
    names = {
        "_allgather_base": "all_gather_base",
        "all_gather_into_tensor": "all_gather_base",
        "reducescatterbase": "reduce_scatter_base",
        "alltoall_base": "all_to_allv",
        "alltoallsingle": "all_to_all_single",
        "recvAnysource": "recv",
        "incast": "incast",
    }
    held = param(tmp_path, *({"comms": name, "in_msg_size": 2} for name in names))
    assert [entry.op.name for entry in held] == list(names.values())
    dtypes = {"Half": "float16", "double": "float64", "Long": "int64", "short": "int16"}
    dtypes |= {"Char": "int8", "Byte": "uint8", "BOOL": "bool", "torch.bfloat16": "bfloat16"}
    held = param(tmp_path, *({"comms": "reduce", "in_msg_size": 2, "dtype": d} for d in dtypes))
    assert [entry.op.dtype for entry in held] == list(dtypes.values())


def test_the_other_size_of_a_gather_or_scatter_follows_from_the_group(tmp_path):
    held = param(
        tmp_path,
        {"comms": "init", "pg_id": 1, "global_ranks": [0, 2]},
        {"comms": "gather", "in_msg_size": 3, "world_size": 4},
        {"comms": "scatter", "out_msg_size": 3, "pg_id": 1},
        {"comms": "scatter", "in_msg_size": 8},
    )
    assert [(e.op.in_elems, e.op.out_elems) for e in held[1:]] == [(3, 12), (6, 3), (8, 2)]


def test_waits_find_their_ops(tmp_path):
    def op(**more):
        return {"comms": "all_reduce", "in_msg_size": 1, **more}

    def wait(**more):
        return {"comms": "wait", **more}

    named = param(tmp_path, op(req=5), op(req=0), wait(req=0), wait(req=5), op(req=5), wait(req=5))
    assert [e.waits_for for e in named if e.op.kind == "wait"] == [1, 0, 4]
    unnamed = param(tmp_path, op(), op(), wait(), wait(), wait(), op())
    assert [e.waits_for for e in unnamed[2:5]] == [0, 1, None]
    assert [unnamed[at].op.blocking for at in (0, 5)] == [False, None]


def test_compute(tmp_path, shared_data):
    gemm = {"compute": "gemm", "mm_dim": 8, "dtype": "half", "count": 3}
    compute = param(tmp_path, gemm, {"comms": "barrier"})[0].op.compute
    assert (compute.gemms, compute.count) == ((Gemm(8, 8, 8, "float16"),), 3)
    recipe = read_trace(shared_data / "comms/param_basic/commcanary_4rank.json").ranks[0].entries[2]
    assert recipe.op.compute.gemms_of(3) == (Gemm(20, 8192, 8192, "bfloat16"),)


ENTRIES = [{"comms": "barrier"}, {"comms": "all_reduce", "in_msg_size": 4, "markers": ["é"]}]
TEXT = json.dumps(ENTRIES, ensure_ascii=False, indent=1)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        "\n".join(map(json.dumps, ENTRIES)).encode(),
    ],
    ids=["gzip", "bom", "utf-16", "cp1252", "lines"],
)
def test_files_as_people_save_them(cli, tmp_path, content):
    (tmp_path / "trace.txt").write_bytes(content)
    entry = read_trace(tmp_path / "trace.txt").ranks[0].entries[1]
    assert (entry.op.in_elems, entry.markers) == (4, ("é",))
    assert cli("comms", "check", "-", stdin=content).code == 0


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"comms": "reduce", "in_msg_size": -4}, "in_msg_size is negative"),
        ({"comms": "reduce", "in_msg_size": 1.5}, "must be a whole number"),
        ({"comms": "reduce", "in_msg_size": {}}, "in_msg_size"),
        ({"comms": "reduce"}, "needs in_msg_size"),
        ({"comms": "reduce", "in_msg_size": 1, "dtype": "flaot"}, "unknown dtype 'flaot'"),
        ({"comms": "all_to_allv", "in_split": [1, -1]}, "in_split is negative"),
        ({"comms": "init", "global_ranks": [0, 0]}, "a rank twice"),
        ({"comms": "barrier", "world_size": 10**12}, "above the limit"),
        ({"compute": "gemm"}, "needs mm_dim"),
        ({"name": "barrier"}, 'needs "comms" or "compute"'),
        (7, "must be a JSON object"),
    ],
)
def test_a_bad_entry_is_refused_with_its_index(tmp_path, entry, cause):
    with pytest.raises(InputError, match=f"t.json, entry 1: .*{cause}"):
        param(tmp_path, {"comms": "barrier"}, entry)


@pytest.mark.parametrize("entries", [[], [{"comms": "allreduse"}], [{"comms": "wait"}]])
def test_a_trace_with_no_usable_op_says_how_to_record(tmp_path, entries):
    with pytest.raises(InputError, match=r"(?s)no usable communication op.*comms record"):
        param(tmp_path, *entries)


@pytest.mark.parametrize("pattern", ["{}.json", "rank{}_step20.json", "run7.{}.v2.json"])
def test_ranks_come_from_file_names_and_other_files_are_passed_over(tmp_path, pattern):
    for rank in (0, 1, 10):
        entries = [{"comms": "reduce", "in_msg_size": rank}]
        (tmp_path / pattern.format(rank)).write_text(json.dumps(entries))
    (tmp_path / "README.md").write_text("Traces of last night's job.")
    assert {r: t.entries[0].op.in_elems for r, t in read_trace(tmp_path).ranks.items()} == {
        0: 0,
        1: 1,
        10: 10,
    }


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("1.json", "<html>", "1.json: this is none of"),
        ("1.json", TEXT[:-20], "1.json, line .*cut short"),
        ("other.json", TEXT, "its name gives its rank"),
        ("profile.json", kineto(0), "it mixes"),
    ],
)
def test_a_folder_that_cannot_be_one_job_is_refused(tmp_path, name, content, cause):
    (tmp_path / "0.json").write_text(TEXT)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_trace(tmp_path)


def test_windows_that_begin_at_different_ops_are_inconclusive(check, tmp_path):
    calls = [{"Collective name": "allreduce", "In msg nelems": n, "Group size": 4} for n in (1, 2)]
    for rank in range(4):
        (tmp_path / f"{rank}.json").write_text(kineto(rank, *calls[rank == 2 :]))
    assert check(tmp_path)["codes"] == ["comms.inconclusive"]


@pytest.mark.parametrize(("old", "new"), [("\n", "\r"), (" nranks", "\xa0nranks")])
def test_a_log_as_people_paste_it(check, tmp_path, old, new):
    (tmp_path / "job.log").write_bytes(nccl_log().replace(old, new).encode())
    assert check(tmp_path / "job.log")["summary"]["entries"] == 16


def test_text_before_the_json_is_named(tmp_path):
    (tmp_path / "t.json").write_text(f"// saved from the wiki\n{TEXT}")
    with pytest.raises(InputError, match="line 1: other text comes before the JSON"):
        read_trace(tmp_path / "t.json")
