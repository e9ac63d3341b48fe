"""The one trace model that every reader fills, and the spellings of ops and dtypes.

Sizes count elements, and every rank number is global. An `Op` says what was asked for and is
shared by all entries that ask for the same, which is what keeps a thousand ranks in memory. An
`Entry` is one use of it by one rank.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, TypeAlias

import msgspec

Form: TypeAlias = Literal["tensor", "list", "coalesced"]
Format: TypeAlias = Literal["param", "et", "kineto", "flight_recorder", "nccl_log", "recording"]
# "started" is a pending op whose kernel is known to run.
State: TypeAlias = Literal["unknown", "pending", "started", "done", "failed"]

DEFAULT_GROUP = "default"
DEFAULT_DTYPE = "float32"
ANY_SOURCE = -1
MAX_RANKS = 1 << 20

ROOTED = frozenset({"reduce", "broadcast", "gather", "scatter"})
REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
COLLECTIVES = ROOTED | REDUCING | {"all_gather", "all_to_all", "all_to_allv", "barrier"}
P2P = frozenset({"send", "recv"})
COMMUNICATING = COLLECTIVES | P2P
# The other kinds are "wait", "batch" (launches the batched sends and receives before it), "init"
# (declares a group), "compute" and "unknown".

DTYPE_BYTES = {
    "bool": 1, "int8": 1, "uint8": 1, "int16": 2, "uint16": 2, "int32": 4, "uint32": 4,
    "int64": 8, "uint64": 8, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
    "complex32": 4, "complex64": 8, "complex128": 16, "float8_e4m3fn": 1, "float8_e4m3fnuz": 1,
    "float8_e5m2": 1, "float8_e5m2fnuz": 1, "float8_e8m0fnu": 1, "float4_e2m1fn_x2": 1,
}  # fmt: skip

_DTYPES = {name.replace("_", ""): name for name in DTYPE_BYTES} | {
    "float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16",
    "double": "float64", "fp64": "float64", "bf16": "bfloat16", "int": "int32",
    "long": "int64", "longint": "int64", "longlong": "int64", "short": "int16",
    "shortint": "int16", "char": "int8", "signedchar": "int8", "byte": "uint8",
    "unsignedchar": "uint8", "shortunsignedint": "uint16", "unsignedshort": "uint16",
    "unsignedint": "uint32", "longunsignedint": "uint64", "unsignedlong": "uint64",
    "complexhalf": "complex32", "complexfloat": "complex64", "complexdouble": "complex128",
    "fp8e4m3": "float8_e4m3fn", "float8e4m3": "float8_e4m3fn", "fp8e5m2": "float8_e5m2",
}  # fmt: skip

_SPELLINGS: dict[tuple[str, Form], str] = {
    ("all_reduce", "tensor"): "allreduce allreducesparse sparseallreduce",
    ("all_reduce", "coalesced"): "allreducecoalesced",
    ("reduce", "tensor"): "reduce reduceoop",
    ("broadcast", "tensor"): "broadcast broadcastoop bcast broadcastobjectlist",
    ("all_gather", "list"): "allgather allgatherv allgatherobject",
    ("all_gather", "tensor"): "allgatherbase allgatherintotensor allgathersingle",
    ("all_gather", "coalesced"): (
        "allgathercoalesced allgatherintotensorcoalesced allgathersinglecoalesced"
    ),
    ("reduce_scatter", "list"): "reducescatter reducescatterv",
    ("reduce_scatter", "tensor"): "reducescatterbase reducescattertensor reducescattersingle",
    ("reduce_scatter", "coalesced"): (
        "reducescattercoalesced reducescattertensorcoalesced reducescattersinglecoalesced"
    ),
    ("gather", "list"): "gather",
    ("scatter", "list"): "scatter",
    ("all_to_all", "list"): "alltoall",
    ("all_to_all", "tensor"): "alltoallsingle",
    ("all_to_allv", "tensor"): "alltoallv alltoallbase",
    ("barrier", "tensor"): "barrier monitoredbarrier allreducebarrier",
    ("send", "tensor"): "send isend",
    ("recv", "tensor"): "recv irecv recvanysource",
    ("batch", "tensor"): "batchisendirecv",
    ("wait", "tensor"): "wait",
    ("init", "tensor"): "init",
}
_KINDS = {word: meaning for meaning, words in _SPELLINGS.items() for word in words.split()}
_NAMES = {
    ("all_reduce", "coalesced"): "all_reduce_coalesced",
    ("all_gather", "tensor"): "all_gather_base",
    ("all_gather", "coalesced"): "all_gather_coalesced",
    ("reduce_scatter", "tensor"): "reduce_scatter_base",
    ("reduce_scatter", "coalesced"): "reduce_scatter_coalesced",
    ("all_to_all", "tensor"): "all_to_all_single",
    ("batch", "tensor"): "batch_isend_irecv",
}
_REDUCE_OPS = {"prod": "product", "mean": "avg", "average": "avg", "premulsum": "premul_sum"}


def letters(spelling: str) -> str:
    """What is left of an op's name when case and punctuation are ignored."""
    return re.sub("[^a-z]", "", spelling.lower())


@lru_cache(maxsize=1024)
def parse_op(spelling: str) -> tuple[str, Form]:
    """The kind and form that a name stands for. The kind is "unknown" if it stands for none."""
    return _KINDS.get(letters(spelling), ("unknown", "tensor"))


@lru_cache(maxsize=1024)
def parse_dtype(spelling: str) -> str | None:
    """torch's name for a dtype as PARAM, C++ or NCCL spell it, or None."""
    bare = re.sub(r"torch\.|c10::|at::|^nccl", "", spelling.strip().lower())
    return _DTYPES.get(re.sub("[^a-z0-9]", "", bare))


def parse_reduce_op(spelling: str) -> str:
    """One spelling for a reduce op: sum, avg, product, min, max, band, bor, bxor, premul_sum."""
    word = letters(spelling.rpartition(".")[2])
    return _REDUCE_OPS.get(word, word)


class Gemm(msgspec.Struct, frozen=True, gc=False):
    """An (m, k) matrix times a (k, n) one."""

    m: int
    k: int
    n: int
    dtype: str = DEFAULT_DTYPE


class Compute(msgspec.Struct, frozen=True, gc=False):
    """Work between ops, done `count` times. With no GEMM and no duration it cannot be replayed."""

    gemms: tuple[Gemm, ...] = ()
    gemms_by_rank: tuple[tuple[int, tuple[Gemm, ...]], ...] = ()
    duration_ns: int | None = None
    count: int = 1
    settings: tuple[tuple[str, int | str], ...] = ()  # of an embedding lookup, as written

    def gemms_of(self, rank: int) -> tuple[Gemm, ...]:
        """The GEMMs that `rank` runs."""
        return dict(self.gemms_by_rank).get(rank, self.gemms)


class Op(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """What a rank asks for. `None` means that the trace does not say.

    Sizes are a rank's totals, as written: an all_gather's output is the whole, and so is a
    reduce_scatter's input. A gather or scatter has the root's sizes on every rank. Splits give the
    elements for each member, in the group's order, and are empty when even; an uneven all_gather
    has `out_splits` and an uneven reduce_scatter `in_splits`.
    """

    kind: str
    form: Form = "tensor"
    in_elems: int = 0
    out_elems: int = 0
    dtype: str = DEFAULT_DTYPE
    group: str = DEFAULT_GROUP
    group_size: int | None = None
    in_splits: tuple[int, ...] = ()
    out_splits: tuple[int, ...] = ()
    parts: tuple[int, ...] = ()  # the input tensors of a coalesced op; they add up to in_elems
    root: int | None = None
    src: int | None = None  # ANY_SOURCE for a recv from anyone
    dst: int | None = None
    tag: int = 0
    reduce_op: str | None = None
    blocking: bool | None = None  # False: the rank goes on, and may wait later
    batched: bool = False  # a send or recv that the next "batch" entry launches
    compute: Compute | None = None
    written: str = ""  # the name as the file spells it

    @property
    def name(self) -> str:
        """The name that reports use: PARAM's where it has one."""
        if self.kind in P2P and self.blocking is False:
            return "i" + self.kind
        if self.kind in ("unknown", "compute"):
            return self.written or self.kind
        if self.kind == "all_to_all" and letters(self.written) == "alltoall":
            return self.kind  # torch's traces give the tensor form this name too
        return _NAMES.get((self.kind, self.form), self.kind)

    @property
    def peer(self) -> int | None:
        """The other rank of a send or recv."""
        return self.dst if self.kind == "send" else self.src

    @property
    def own_rank(self) -> int | None:
        """The rank that issues a send or recv."""
        return self.src if self.kind == "send" else self.dst

    @property
    def in_bytes(self) -> int:
        return self.in_elems * DTYPE_BYTES[self.dtype]

    @property
    def out_bytes(self) -> int:
        return self.out_elems * DTYPE_BYTES[self.dtype]


class Entry(msgspec.Struct, gc=False):
    """One op of one rank. Entries may be shared between ranks: copy one to change it."""

    op: Op
    index: int  # the entry's number in its file, from 0; unique in a rank, and increasing
    seq: int | None = None  # the op's number in its group, or a message's between its two ranks
    waits_for: int | None = None  # a wait's op, by `index`; None if that is not in the trace
    state: State = "unknown"
    start_ns: int | None = None  # from the rank's first entry
    duration_ns: int | None = None  # until the op completed; for a wait, the time blocked
    busy_ns: int | None = None  # spent outside communication calls since the entry before
    markers: tuple[str, ...] = ()  # outermost first
    source: str = ""  # "train.py:41 in step"


@dataclass(frozen=True)
class Group:
    """A process group. `ranks` is None where the trace does not list the members."""

    name: str
    ranks: tuple[int, ...] | None = None
    size: int | None = None
    description: str = ""


@dataclass
class RankTrace:
    """A rank's entries in issue order, and what is known of the process that issued them."""

    rank: int
    entries: list[Entry]
    path: str = ""
    host: str = ""
    # "exited": it ran to its end. "failed": it raised. "stopped": it was killed, or is a dump.
    # "running": it may issue more. "window": the trace covers only a part of its life.
    ending: Literal["exited", "failed", "stopped", "running", "window"] = "exited"
    error: str = ""  # what it raised
    idle_ns: int = 0  # how long it is known to have lived after its last event
    last_seen: str = ""  # the source line at which it then stood
    cut_start: bool = False  # earlier ops are lost, as in a ring buffer
    gaps: list[str] = field(default_factory=list)  # why ops may be missing from it
    # By group: the number of the last collective issued, and of the last known to be complete.
    issued: dict[str, int] = field(default_factory=dict)
    completed: dict[str, int] = field(default_factory=dict)
    # By (group, src, dst, tag): the number of the last send or recv, where entries are lost.
    messages: dict[tuple[str, int, int, int], int] = field(default_factory=dict)


@dataclass
class Trace:
    """One job. `ranks` lacks those that left no file.

    A `shared` trace is one PARAM file for every rank: it is held as rank 0 until `spread`, and
    its `world_size` is None if no entry implies one.
    """

    format: Format
    ranks: dict[int, RankTrace]
    world_size: int | None
    groups: dict[str, Group] = field(default_factory=dict)
    shared: bool = False
    path: str = ""
    label: str = ""  # tells the jobs of one run apart: "attempt 1"
    attempt: int = 0
    blind_spots: list[str] = field(default_factory=list)  # what this kind of trace cannot show

    def members(self, group: str) -> Sequence[int] | None:
        """The ranks of a group in its own order, or None if they cannot be told."""
        known = self.groups.get(group) or Group(group)
        if known.ranks is not None:
            return known.ranks
        if self.world_size is not None and known.size in (None, self.world_size):
            return range(self.world_size)
        return None

    def spread(self, world_size: int) -> Trace:
        """Give each rank of a shared trace its own entries. Other traces are returned as they are.

        A rank leaves out other ranks' sends and receives, the ops of groups that it is not in,
        and the waits for those.
        """
        if not self.shared:
            return self
        whole = self.ranks[0]
        sized = replace(self, world_size=world_size, shared=False)
        members = {name: sized.members(name) for name in {e.op.group for e in whole.entries}}
        filled = {
            op: fill_sizes(op, len(members[op.group] or ()))
            for op in {entry.op for entry in whole.entries}
        }
        entries = [msgspec.structs.replace(entry, op=filled[entry.op]) for entry in whole.entries]
        sets = {name: frozenset(ranks) for name, ranks in members.items() if ranks is not None}
        sized.ranks = {
            rank: replace(whole, rank=rank, entries=own_entries(entries, rank, sets))
            for rank in range(world_size)
        }
        return sized


def own_entries(entries: list[Entry], rank: int, sets: dict[str, frozenset[int]]) -> list[Entry]:
    """The entries that are `rank`'s to issue. `sets` has the members of the known groups."""
    own: list[Entry] = []
    others: set[int] = set()
    for entry in entries:
        op = entry.op
        if op.kind == "wait":
            mine = entry.waits_for not in others
        elif op.kind in P2P and op.own_rank is not None:
            mine = op.own_rank == rank
        else:
            mine = op.kind in ("init", "batch") or op.group not in sets or rank in sets[op.group]
        if mine:
            own.append(entry)
        else:
            others.add(entry.index)
    return own


def fill_sizes(op: Op, group_size: int | None) -> Op:
    """Derive a size that is absent (0) from the other one and the group."""
    if not group_size or bool(op.in_elems) == bool(op.out_elems):
        return op
    if op.kind in ("gather", "all_gather") and not op.out_splits:
        share = op.in_elems or op.out_elems // group_size
        return msgspec.structs.replace(
            op, in_elems=share, out_elems=op.out_elems or share * group_size
        )
    if op.kind in ("scatter", "reduce_scatter") and not op.in_splits:
        share = op.out_elems or op.in_elems // group_size
        return msgspec.structs.replace(
            op, in_elems=op.in_elems or share * group_size, out_elems=share
        )
    return op
