"""The errors that the command line shows as one message, with exit code 2."""

from __future__ import annotations

import os


class GpuprobeError(Exception):
    """A problem that the user can fix. `hint` says how."""

    def __init__(self, message: str, *, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message

    def __reduce__(self) -> tuple[object, ...]:
        # Readers run in worker processes, and subclasses take other arguments than `args` holds.
        return BaseException.__new__, (type(self), *self.args), self.__dict__


class UsageError(GpuprobeError, ValueError):
    """Arguments that are wrong, or that do not fit together."""


class InputError(GpuprobeError):
    """A file that cannot be read. `place` is where in it: "line 7", "byte 4096", "entry 3"."""

    def __init__(
        self, path: str | os.PathLike[str], cause: str, *, place: str = "", hint: str = ""
    ) -> None:
        self.path = os.fspath(path)
        self.place = place
        self.cause = cause
        name = "standard input" if self.path == "-" else self.path
        super().__init__(f"{name}, {place}: {cause}" if place else f"{name}: {cause}", hint=hint)


class OutputError(GpuprobeError):
    """A file that cannot be written, or must not be."""
