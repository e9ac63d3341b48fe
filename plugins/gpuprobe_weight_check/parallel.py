"""Work on threads, with results in order and bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gpuprobe.device import usable_cpus

Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_AHEAD = 4


def default_threads() -> int:
    """At least 4, to keep a disk busy; at most 8, as each holds a buffer."""
    return min(8, max(4, usable_cpus()))


def in_order(
    function: Callable[[Task], Result], tasks: Iterable[Task], threads: int
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result. The order keeps sums of floats the same for any thread count."""
    pool = ThreadPoolExecutor(threads, "gpuprobe-weights")
    pending: deque[tuple[Task, Future[Result]]] = deque()
    try:
        for task in tasks:
            pending.append((task, pool.submit(function, task)))
            if len(pending) >= threads * _TASKS_AHEAD:
                done, future = pending.popleft()
                yield done, future.result()
        for done, future in pending:
            yield done, future.result()
    finally:
        pool.shutdown(cancel_futures=True)
