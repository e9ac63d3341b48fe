"""Ops as torch's own profilers describe them, in execution traces and in Kineto traces."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuprobe_comms_replay.model import (
    ANY_SOURCE,
    COMMUNICATING,
    DEFAULT_DTYPE,
    DEFAULT_GROUP,
    P2P,
    ROOTED,
    Form,
    Op,
    letters,
    parse_dtype,
    parse_op,
)
from gpuprobe_comms_replay.readers.catalog import Catalog, known_dtype, rank_number, whole_number


@dataclass
class TorchCall:
    """The arguments of one `record_param_comms`. `other` is the group-local root or peer."""

    name: str
    group: str
    in_elems: int = 0
    out_elems: int = 0
    dtype: str = DEFAULT_DTYPE
    in_splits: Sequence[Any] = ()
    out_splits: Sequence[Any] = ()
    other: int | None = None
    parts: Sequence[int] = field(default_factory=tuple)
    form: Form | None = None
    blocking: bool | None = False


def group_name(name: Any, description: Any = "") -> str:
    """torch calls the group of all ranks "0"."""
    return DEFAULT_GROUP if str(name) in ("0", "") or description == "default_pg" else str(name)


def number_list(value: Any) -> list[Any] | None:
    """A list that may be held in a string. None if it is absent, or was cut short."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            return None
    return value if isinstance(value, list) and "..." not in value else None


def declare_table(table: Iterable[Any], catalog: Catalog) -> dict[Any, str]:
    """Note the groups of a `pg_config` table. Returns their names by every id that ops may use."""
    names: dict[Any, str] = {}
    for row in table:
        size = row.get("group_size", row.get("pg_size"))
        size = None if size is None else rank_number(size, "a group's size")
        listed = number_list(row.get("ranks"))
        ranks = [rank_number(rank, "a group's rank") for rank in listed or ()]
        if listed == [] and size:
            ranks = list(range(size))
        description = str(row.get("pg_desc") or "")
        name = catalog.declare(
            group_name(row.get("pg_name", ""), description),
            ranks if ranks and size in (None, len(ranks)) else None,
            size,
            "" if description in ("default_pg", "undefined") else description,
        )
        names |= {row[key]: name for key in ("backend_id", "uid", "pg_name") if key in row}
    return names


def strided(start: Any, stride: Any, size: Any) -> range | None:
    """A group's members, where torch could put them as a first rank and a stride."""
    if not all(isinstance(n, int) for n in (start, stride, size)) or start < 0 or size < 1:
        return None
    stride = 1 if size == 1 else stride
    if stride < 1:
        return None
    return range(start, rank_number(start + stride * (size - 1), "a rank") + 1, stride)


def build_op(call: TorchCall, rank: int, catalog: Catalog) -> Op:
    """The op of a call by `rank`. Raises ValueError."""
    kind, form = parse_op(call.name)
    if kind in ("wait", "init", "batch"):
        return catalog.op(Op(kind, written=call.name))
    group = catalog.groups[catalog.declare(call.group)]
    common: dict[str, Any] = {"group": group.name, "group_size": group.size, "written": call.name}
    if kind == "barrier":
        return catalog.op(Op(kind, blocking=call.blocking, **common))
    sizes = whole_number(call.in_elems, "a size"), whole_number(call.out_elems, "a size")
    if kind not in COMMUNICATING:
        return catalog.op(Op(kind, form, *sizes, parse_dtype(call.dtype) or "uint8", **common))
    in_splits = out_splits = tuple[int, ...]()
    if kind.startswith("all_to_all"):
        in_splits, out_splits = map(_elements, (call.in_splits, call.out_splits), sizes)
        kind = "all_to_allv" if in_splits or out_splits else kind
    other = call.other
    if other is not None and group.ranks:
        other = group.ranks[other] if 0 <= other < len(group.ranks) else None
    if letters(call.name) == "recvanysource":
        other = ANY_SOURCE
    ends = (rank, other) if kind == "send" else (other, rank) if kind in P2P else (None, None)
    op = Op(
        kind,
        call.form or form,
        *whole_sizes(kind, *sizes, group.size),
        known_dtype(call.dtype),
        in_splits=in_splits,
        out_splits=out_splits,
        parts=tuple(call.parts) if form == "coalesced" else (),
        root=other if kind in ROOTED else None,
        src=ends[0],
        dst=ends[1],
        blocking=call.blocking,
        **common,
    )
    return catalog.op(op)


def whole_sizes(kind: str, in_elems: int, out_elems: int, size: int | None) -> tuple[int, int]:
    """torch gives only the tensors that a rank holds; the model has the root's sizes."""
    if kind == "gather" and size:
        return in_elems, in_elems * size
    if kind == "scatter" and size:
        return out_elems * size, out_elems
    if kind in P2P or kind in ("broadcast", "reduce", "all_reduce"):
        return in_elems or out_elems, out_elems or in_elems
    return in_elems, out_elems


def _elements(splits: Sequence[Any], total: int) -> tuple[int, ...]:
    """torch's splits count rows of the tensor."""
    rows = [whole_number(split, "a split") for split in splits]
    width = total // sum(rows) if sum(rows) and total % sum(rows) == 0 else 1
    return tuple(count * width for count in rows)


def is_marker(name: str) -> bool:
    """Whether a profiler range is a label that someone chose, and not an operator."""
    return "::" not in name and not name.startswith(
        ("[pytorch|", "nccl:", "gloo:", "xccl:", "record_param_comms")
    )
