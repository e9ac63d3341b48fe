"""Names for the values in an autotuner's key.

Triton's key holds the key arguments that a launch passed, then the dtype of each argument that has
one. An argument left at its default is absent, so a position alone does not name a value.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .values import plain

EXTRA = "_extra"

_TORCH_DTYPE = re.compile(r"torch\.\w+")
# NumPy scalars and reinterpreted tensors print their dtypes bare, as a key argument's value may be.
_ANY_DTYPE = re.compile(r"torch\.\w+|u?int\d+|float\d+|bool|(fp|bf)\d\w*")
_LONGEST_CHAIN = 16


def layers(kernel: Any) -> Iterator[Any]:
    """`kernel`, then each wrapper inside it, down to the plain function."""
    for _ in range(_LONGEST_CHAIN):
        if kernel is None:
            return
        yield kernel
        kernel = None if inspect.isfunction(kernel) else getattr(kernel, "fn", None)


def heuristics_of(layer: Any) -> Mapping[str, Any]:
    """The arguments that this wrapper computes, if it is a `triton.heuristics`."""
    values = getattr(layer, "values", None)
    return values if isinstance(values, dict) else {}


def key_at_launch(tuner: Any, passed: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Triton's key for a launch with these arguments, and the same values by name."""
    known = set(tuner.arg_names)
    names = [name for name in tuner.keys if name in passed and name in known]
    dtypes = [str(v.dtype) for name, v in passed.items() if name in known and hasattr(v, "dtype")]
    labelled = {name: plain(passed[name]) for name in names}
    if dtypes:
        labelled[EXTRA] = dtypes
    return (*(passed[name] for name in names), *dtypes), labelled


def label_key(tuner: Any, key: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Name the values of a cached key, whose launch was not seen. The rest go under `_extra`."""
    values = key if isinstance(key, tuple) else (key,)
    names, optional = _possible_names(tuner, names)
    labelled: dict[str, Any] = {}
    extra = []
    for value, name in zip(values, _place(values, names, optional), strict=True):
        if name is None:
            extra.append(plain(value))
        else:
            labelled[name] = plain(value)
    if extra:
        labelled[EXTRA] = extra
    return labelled


def _possible_names(tuner: Any, given: Sequence[str] | None) -> tuple[list[str], set[str]]:
    """The names that can reach this tuner's key, and those of them that a launch may leave out."""
    optional: set[str] = set()
    for layer in layers(tuner):
        optional.update(heuristics_of(layer))
        if inspect.isfunction(layer):
            parameters = inspect.signature(layer).parameters.values()
            optional.update(p.name for p in parameters if p.default is not p.empty)
    if given is not None:
        return list(given), optional
    names = _listed(tuner, "keys")
    if known := _listed(tuner, "arg_names"):
        names = [name for name in names if name in known]
    # A launch cannot pass what a config sets.
    tuned = {name for c in _listed(tuner, "configs") for name in getattr(c, "kwargs", ())}
    return [name for name in names if name not in tuned], optional


def _listed(tuner: Any, attribute: str) -> list[Any]:
    value = getattr(tuner, attribute, None)
    return list(value) if isinstance(value, (list, tuple)) else []


def _place(values: Sequence[Any], names: list[str], optional: Collection[str]) -> list[str | None]:
    """For each value, the name on which every possible reading of the key agrees, or None."""
    required = sum(name not in optional for name in names)
    most = len(values)
    while most and _matches(_TORCH_DTYPE, values[most - 1]):
        most -= 1
    fewest = most
    while fewest and _matches(_ANY_DTYPE, values[fewest - 1]):
        fewest -= 1
    if fewest < required <= len(values):
        fewest, most = required, max(most, required)
    counts = range(min(fewest, len(names)), min(most, len(names)) + 1)
    readings = [_names_for(count, names, optional) for count in counts]
    placed: list[str | None] = []
    for index in range(len(values)):
        options = {name for r in readings for name in (r[index] if index < len(r) else {None})}
        placed.append(options.pop() if len(options) == 1 else None)
    return placed


def _matches(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and bool(pattern.fullmatch(value))


def _names_for(count: int, names: list[str], optional: Collection[str]) -> list[set[str | None]]:
    """The names that each of `count` values can have, when only optional names are left out."""
    missing = len(names) - count
    spare = sum(name in optional for name in names)
    found: list[set[str | None]] = [set() for _ in range(count)]
    before = 0
    for position, name in enumerate(names):
        after = spare - before - (name in optional)
        for skipped in range(max(0, missing - after), min(before, missing) + 1):
            found[position - skipped].add(name)
        before += name in optional
    return found
