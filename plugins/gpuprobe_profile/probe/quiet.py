"""Keeps the profiler's chatter out of the job's output."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

_CHATTER = (b"External init callback must run in same thread", b"Toggling CPU activity with GPU")


@contextlib.contextmanager
def kineto_log_off() -> Iterator[None]:
    """Kineto reads its log level once, as it starts. The job's children must not inherit ours."""
    chosen = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if not chosen:
            del os.environ["KINETO_LOG_LEVEL"]


@contextlib.contextmanager
def chatter_dropped() -> Iterator[None]:
    """Drop two harmless lines that torch's C++ prints. Whatever else is written is passed on."""
    with contextlib.ExitStack() as stack:
        try:
            held = stack.enter_context(tempfile.TemporaryFile())
            stderr = stack.enter_context(os.fdopen(os.dup(2), "wb"))
        except OSError:
            yield
            return
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not any(c in line for c in _CHATTER))
