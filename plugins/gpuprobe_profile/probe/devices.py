"""Which accelerator and rank a process has, found without initialising anything."""

from __future__ import annotations

import contextlib
import os
from typing import Any

_KNOWN = ("cuda", "xpu", "npu", "mtia", "hpu")
_DRIVER_NODES = {"cuda": ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"), "xpu": ("/dev/dri",)}


def _first(torch: Any, question: str) -> str | None:
    for name in _KNOWN:
        # vars(), because torch imports some submodules when they are first named.
        ask = getattr(vars(torch).get(name), question, None)
        if ask is not None and ask():
            return name
    return None


def device_in_use(torch: Any) -> str | None:
    """The accelerator that the job has already touched."""
    return _first(torch, "is_initialized")


def device_available(torch: Any) -> str | None:
    """The accelerator that the job could use. Asking may load its driver."""
    return device_in_use(torch) or _first(torch, "is_available")


def can_trace(torch: Any, device: str) -> bool:
    """Whether this build of torch can record the device's kernels."""
    supported = {activity.name.lower() for activity in torch.profiler.supported_activities()}
    return ("privateuse1" if device == "npu" else device) in supported


def dormant_device(torch: Any) -> str | None:
    """An accelerator that is here but that the job has not touched yet.

    Starting any profiler loads its driver. After that the job could neither choose its cards with
    CUDA_VISIBLE_DEVICES nor use them in forked workers.
    """
    if device_in_use(torch) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    version = torch.version
    built = {"cuda": version.cuda or version.hip, "xpu": getattr(version, "xpu", None)}
    for name, nodes in _DRIVER_NODES.items():
        if built[name] and any(map(os.path.exists, nodes)):
            return name
    return None


def capturing_graph(torch: Any) -> bool:
    """Whether this thread is recording a CUDA graph, which a synchronisation would ruin."""
    return device_in_use(torch) == "cuda" and bool(torch.cuda.is_current_stream_capturing())


def in_process_group(torch: Any) -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def own_rank(torch: Any) -> int | None:
    """The rank that was given to this very process, if it has one yet."""
    return int(torch.distributed.get_rank()) if in_process_group(torch) else _variable("RANK")


def task_rank() -> int:
    """The rank of the scheduler's task, which every process within that task inherits."""
    ranks = map(_variable, ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"))
    return next((rank for rank in ranks if rank is not None), 0)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def distributed_info(torch: Any) -> dict[str, Any] | None:
    """The `distributedInfo` of a trace, with the keys that trace viewers expect."""
    if not in_process_group(torch):
        return None
    dist = torch.distributed
    backend = str(dist.get_backend())
    info = {"backend": backend, "rank": dist.get_rank(), "world_size": dist.get_world_size()}
    with contextlib.suppress(AttributeError, RuntimeError):
        info["pg_count"] = dist.get_pg_count()
        info["pg_config"] = dist.distributed_c10d._get_all_pg_configs()
        if "nccl" in backend:
            info["nccl_version"] = ".".join(map(str, torch.cuda.nccl.version()))
    return info
