"""Finding a launch's pin, in a pins document that the parent has already checked."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from .kernel import Kernel
from .values import config_values, frozen, plain, stable_module


class UnpinnedKeyError(RuntimeError):
    """Under strict pins, a kernel was launched with a key that has no usable pin."""


class Pins:
    """Pinned configs by kernel and key."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._entries: dict[str, list[tuple[dict[str, Any], dict[Hashable, Any]]]] = {}
        for entry in document["kernels"]:
            choices = {frozen(choice["key"]): choice for choice in entry["choices"]}
            self._entries.setdefault(entry["kernel"], []).append((entry, choices))

    def find(self, kernel: Kernel, key: dict[str, Any], configs: Sequence[Any]) -> tuple[Any, str]:
        """The pinned one of `configs`; or None, with the reason if there is a pin that is stale.

        The object is the tuner's own, since a rebuilt one would lose its `pre_hook`.
        """
        module, wanted = stable_module(kernel.module), frozen(key)
        entries = self._entries.get(kernel.kernel, [])
        reasons = []
        for entry, choices in sorted(entries, key=lambda pair: pair[0]["module"] != module):
            # Libraries repeat kernel names: only its module or its source makes it this kernel.
            if entry["module"] != module and entry["source_sha256"] != kernel.source_sha256:
                continue
            if wanted not in choices:
                continue
            changes = _changes(entry, kernel)
            config = None if changes else _among(configs, choices[wanted])
            if config is not None:
                return config, ""
            reasons.append(changes or ["its config is no longer a candidate"])
        reasons.sort(key=len)
        return None, "; ".join(reasons[0]) if reasons else ""


def _changes(entry: dict[str, Any], kernel: Kernel) -> list[str]:
    changes = []
    if entry["source_sha256"] != kernel.source_sha256:
        changes.append("the kernel's source has changed")
    if entry["card"] != kernel.card:
        changes.append(f"it is for the card {entry['card']}, not {kernel.card}")
    if entry["triton"] != kernel.triton:
        changes.append(f"it is for Triton {entry['triton']}, not {kernel.triton}")
    return changes


def _among(configs: Sequence[Any], choice: dict[str, Any]) -> Any:
    wanted = frozen({"num_ctas": 1, **choice["config"]})
    equal = [c for c in configs if frozen({"num_ctas": 1, **config_values(c)}) == wanted]
    # Candidates can differ in nothing but their hook.
    equal.sort(key=lambda config: plain(config.pre_hook) != choice.get("pre_hook"))
    return equal[0] if equal else None
