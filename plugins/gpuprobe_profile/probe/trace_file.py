"""The little that is done to a trace file after torch has written it."""

from __future__ import annotations

import gzip
import os
import re
import shutil
from collections.abc import Iterator
from typing import BinaryIO

_CHUNK_BYTES = 1 << 20
_EVENT_BYTES = 2048
# Higher levels take several times as long for a tenth less.
_GZIP_LEVEL = 3
_REST_OF_EVENT = re.compile(rb'"[^{}]*(\{[^{}]*\}[^{}]*)?\}\s*,')


def check_whole(path: str) -> None:
    """torch's export only logs a failure, such as a full disk, and returns normally."""
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 4096, 0))
            tail = file.read().rstrip()
    except FileNotFoundError:
        tail = b""
    if not (tail.endswith(b"}") and b'"traceName"' in tail):
        raise OSError(f"torch could not write the trace to {path}: is the disk full?")


def erase_events(path: str, name: str) -> None:
    """Overwrite with spaces the events called `name`: the marker of a step that never ended."""
    needle = f'"name": "{name}"'.encode()
    with open(path, "r+b") as file:
        for offset in list(_find(file, needle)):
            start = max(offset - _EVENT_BYTES, 0)
            file.seek(start)
            text = file.read(2 * _EVENT_BYTES)
            opening = text.rfind(b"{", 0, offset - start)
            rest = _REST_OF_EVENT.match(text, offset - start)
            if opening >= 0 and rest:
                file.seek(start + opening)
                file.write(b" " * (rest.end() - opening))


def _find(file: BinaryIO, needle: bytes) -> Iterator[int]:
    position, carried = 0, b""
    while chunk := file.read(_CHUNK_BYTES):
        text = carried + chunk
        at = text.find(needle)
        while at >= 0:
            yield position - len(carried) + at
            at = text.find(needle, at + 1)
        position += len(chunk)
        carried = text[1 - len(needle) :]


def compress(source: str, target: str) -> None:
    with (
        open(source, "rb") as plain,
        open(target, "wb") as raw,
        # No name in the header: it would be that of a temporary file.
        gzip.GzipFile("", "wb", _GZIP_LEVEL, raw) as packed,
    ):
        shutil.copyfileobj(plain, packed, _CHUNK_BYTES)
