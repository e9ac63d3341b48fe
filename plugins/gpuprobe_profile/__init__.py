"""Profile a PyTorch job, and say why it is slow."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.lazy import lazy_exports

if TYPE_CHECKING:
    from .profiler import Profiler

__all__ = ["Profiler"]

__getattr__ = lazy_exports(__name__, {"profiler": ["Profiler"]})
