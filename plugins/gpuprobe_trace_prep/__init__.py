"""Serving traffic and timings as exact simulator input. These names are the public API."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.lazy import lazy_exports

if TYPE_CHECKING:
    from gpuprobe_trace_prep.allreduce import convert_allreduce
    from gpuprobe_trace_prep.identities import block_identities
    from gpuprobe_trace_prep.sessions import root_sessions

__all__ = ["block_identities", "convert_allreduce", "root_sessions"]

__getattr__ = lazy_exports(
    __name__,
    {
        "allreduce": ["convert_allreduce"],
        "identities": ["block_identities"],
        "sessions": ["root_sessions"],
    },
)
