"""Prove that weights are the ones you meant, on disk and live. These names are the public API."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.lazy import lazy_exports

if TYPE_CHECKING:
    from gpuprobe_weight_check.live.checker import WeightChecker
    from gpuprobe_weight_check.live.errors import ExchangeError, WeightMismatchError
    from gpuprobe_weight_check.live.shards import Shard
    from gpuprobe_weight_check.manifest import Manifest

__all__ = ["ExchangeError", "Manifest", "Shard", "WeightChecker", "WeightMismatchError"]

__getattr__ = lazy_exports(
    __name__,
    {
        "live.checker": ["WeightChecker"],
        "live.errors": ["ExchangeError", "WeightMismatchError"],
        "live.shards": ["Shard"],
        "manifest": ["Manifest"],
    },
)
