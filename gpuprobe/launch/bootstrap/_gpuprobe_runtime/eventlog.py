"""An append-only file of JSON records that needs no orderly shutdown."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from typing import Any

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


class EventLog:
    """A header line, then a record a line. Each is written at once, so SIGKILL loses nothing.

    With `keep_last`, a full file becomes `<name>.1` and a new one starts with the sticky records.
    """

    def __init__(
        self,
        path: str,
        header: dict[str, Any],
        failed: Callable[[Exception], None],
        keep_last: int | None = None,
    ) -> None:
        self._path, self._header, self._failed, self._keep_last = path, header, failed, keep_last
        self._lock = threading.RLock()
        self._sticky: list[bytes] = []
        self._segment = self._count = self._earlier = 0
        self._dirty = False
        self._fd = self._open(path)

    def write(self, record: dict[str, Any] | str, sticky: bool = False) -> None:
        """Append a record, which as a string is JSON already. It never raises into the job."""
        try:
            line = ((record if isinstance(record, str) else _encode(record)) + "\n").encode()
            with self._lock:
                if self._fd < 0:
                    return
                if self._count == self._keep_last:
                    self._rotate()
                _write_all(self._fd, line)
                self._dirty = True
                if sticky:
                    self._sticky.append(line)
                else:
                    self._count += 1
        except Exception as error:
            # Going on would leave a gap that readers could not see.
            self.close()
            self._failed(error)

    def sync(self) -> None:
        """Push new records to a network file system's server, where other nodes can read them."""
        if self._dirty and self._fd >= 0:
            self._dirty = False
            os.fsync(self._fd)

    def close(self) -> None:
        """Stop writing. This takes no lock, as a forked child may have inherited it held."""
        fd, self._fd = self._fd, -1
        self._lock = threading.RLock()
        if fd >= 0:
            os.close(fd)

    def _open(self, path: str) -> int:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        position = {"segment": self._segment, "earlier": self._earlier, "sticky": len(self._sticky)}
        header = _encode({**self._header, **position, "keep_last": self._keep_last})
        _write_all(fd, b"".join([header.encode(), b"\n", *self._sticky]))
        return fd

    def _rotate(self) -> None:
        self._segment += 1
        self._earlier += self._count
        self._count = 0
        folder, name = os.path.split(self._path)
        fresh = os.path.join(folder, f".tmp-{name}")
        old, self._fd = self._fd, self._open(fresh)
        os.close(old)
        os.replace(self._path, self._path + ".1")
        os.replace(fresh, self._path)


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
