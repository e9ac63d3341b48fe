"""Runs inside the job, which may not have gpuprobe installed."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuprobe import Runtime


def arm(runtime: Runtime, settings: dict[str, Any]) -> None:
    def on_step(step: Any) -> None:
        if step.number >= settings["skip"] and not runtime.is_helper():
            log = runtime.log("ends", "steps_{label}.jsonl")
            log.write({"step": step.number, "end_ns": time.time_ns()})

    runtime.steps.subscribe(on_step)
