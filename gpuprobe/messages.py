"""Lines for stderr, and the rule that keeps users' text from acting on a terminal."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

# Control characters, line separators, direction overrides, and undecodable bytes of file names.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, *, keep: str = "") -> str:
    """`text` with the characters that a display would act on spelt as escapes, except `keep`."""

    def escape(match: re.Match[str]) -> str:
        return match[0] if match[0] in keep else match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(escape, text)


def say(message: str) -> None:
    """Write a message to stderr."""
    sys.stderr.write(printable(message, keep="\n") + "\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    """Write a warning to stderr."""
    say(f"warning: {message}")


def suggest(word: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence for the closest known word, or nothing."""
    import difflib

    close = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else ""
