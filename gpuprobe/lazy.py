"""Imports that are put off or made cheaper, so that commands start fast."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def lazy_exports(package: str, modules: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A module `__getattr__` for `package`, given the names that each submodule defines."""
    homes = {name: module for module, names in modules.items() for name in names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return load


def import_numpy_without_threads() -> None:
    """For commands that multiply no matrices: OpenBLAS's new threads spin on every core at first.

    The variable is taken back, since the processes that gpuprobe starts must not inherit it.
    """
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        try:
            importlib.import_module("numpy")
        finally:
            del os.environ["OPENBLAS_NUM_THREADS"]
