"""A rank's log: numbers its ops and appends a line for each event, before the event can hang."""

from __future__ import annotations

import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuprobe import Runtime

VERSION = 1
# An op leaves at most its issue, its completion, and the start and end of a wait.
_RECORDS_PER_OP = 4
_FIRST_IDLE_NS = 1_000_000_000


class Journal:
    """Safe to use from any thread. It makes no file until something is written."""

    def __init__(self, runtime: Runtime, keep_last: int | None) -> None:
        self._runtime = runtime
        self._keep = keep_last * _RECORDS_PER_OP + 2 if keep_last else None
        self._log: Any = None
        self._lock = threading.RLock()
        self._index = 0
        self._records = 0
        self._collectives: Counter[str] = Counter()
        self._messages: Counter[tuple[str, str, int, int, int]] = Counter()
        self._gaps: set[str] = set()
        # Wall time at the start, then a clock that never steps back.
        self._origin = time.time_ns() - time.monotonic_ns()
        self._active_ns = self.now()
        self._idle_after_ns = _FIRST_IDLE_NS

    @property
    def started(self) -> bool:
        return self._log is not None

    def now(self) -> int:
        return self._origin + time.monotonic_ns()

    def write(self, record: dict[str, Any], sticky: bool = False) -> None:
        with self._lock:
            if self._log is None:
                self._log = self._runtime.log(
                    "events", "comms_{label}.jsonl", version=VERSION, keep_last=self._keep
                )
            self._log.write(record, sticky=sticky)
            self._records += not sticky
            if self._keep and self._records >= self._keep - 1:
                self._write_counts()

    def _write_counts(self) -> None:
        """So that a ring always tells how far each group has come, used lately or not."""
        self._records = 0
        messages = [[*channel, count] for channel, count in self._messages.items()]
        self._log.write({"e": "counts", "issued": dict(self._collectives), "messages": messages})

    def issue(self, op: dict[str, Any], source: str, markers: list[str]) -> int:
        """Log an op that is about to be issued, and return its index."""
        with self._lock:
            record = self._entry("op", source)
            if op["name"] in ("send", "recv"):
                record["seq"] = self.count_message(op)
            elif op["name"] != "batch_isend_irecv":
                self._collectives[op["group"]] += 1
                record["seq"] = self._collectives[op["group"]]
            record["op"] = op
            if markers:
                record["markers"] = markers
            self.write(record)
            return self._index - 1

    def count_message(self, op: dict[str, Any]) -> int:
        """The number of a send or recv among those with the same ends and tag."""
        channel = op["name"], op["group"], op["src"], op["dst"], op["tag"]
        with self._lock:
            self._messages[channel] += 1
            return self._messages[channel]

    def wait(self, index: int, source: str) -> int:
        """Log that a wait for an op begins, and return the wait's own index."""
        with self._lock:
            self.write({**self._entry("wait", source), "of": index})
            return self._index - 1

    def end(self, index: int, state: str, **more: Any) -> None:
        """Log that the call returned in which an op, or a wait, blocked."""
        self.write({"e": "end", "i": index, "t": self._touch(), "state": state, **more})

    def gap(self, reason: str) -> None:
        """State once that ops are missing from the log."""
        if reason not in self._gaps:
            self._gaps.add(reason)
            self.write({"e": "gap", "text": reason}, sticky=True)

    def idle_due(self) -> bool:
        """True 1, 2, 4... seconds after the last event, so a long hang costs few records."""
        if not self.started or self.now() - self._active_ns < self._idle_after_ns:
            return False
        self._idle_after_ns *= 2
        return True

    def _entry(self, event: str, source: str) -> dict[str, Any]:
        self._index += 1
        return {"e": event, "i": self._index - 1, "t": self._touch(), "at": source}

    def _touch(self) -> int:
        self._active_ns, self._idle_after_ns = self.now(), _FIRST_IDLE_NS
        return self._active_ns
