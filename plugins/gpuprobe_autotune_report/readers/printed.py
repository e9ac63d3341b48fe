"""Keys and configs as Python prints them, which is how logs and triton-dejavu keep them."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any

from gpuprobe_autotune_report.model import Config
from gpuprobe_autotune_report.probe.values import plain

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[()\[\]{}<>,]""")
_ENUM = re.compile(r"<(\w+\.\w+): .*>")
_TRITON_DTYPE = re.compile(r"triton\.language\.(b?float|u?int)(\w+)")
_LONGEST_LITERAL = 10_000


def _split(text: str) -> list[str]:
    """The parts between commas that are outside brackets and quotes."""
    parts, depth, start = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] in "([{<":
            depth += 1
        elif token[0] in ")]}>":
            depth -= 1
        elif token[0] == "," and depth == 0:
            parts.append(text[start : token.start()])
            start = token.end()
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def parse_value(text: str) -> Any:
    """A printed value, spelt as a run records it. What is no literal stays text."""
    if member := _ENUM.fullmatch(text):
        return member[1]
    if dtype := _TRITON_DTYPE.fullmatch(text):
        return {"float": "fp", "bfloat": "bf"}.get(dtype[1], dtype[1]) + dtype[2]
    try:
        return plain(ast.literal_eval(text)) if len(text) <= _LONGEST_LITERAL else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def parse_tuple(text: str) -> list[Any]:
    """The values of a printed tuple."""
    return [parse_value(part) for part in _split(text.strip().removeprefix("(").removesuffix(")"))]


@functools.lru_cache(maxsize=4096)
def parse_config(text: str) -> Config | None:
    """A printed `triton.Config`, or None if `text` is not one."""
    pairs = [part.partition(": ") for part in _split(text)]
    values = {name: parse_value(value) for name, _, value in pairs if name.isidentifier()}
    whole = len(values) == len(pairs) and all(colon for _, colon, _ in pairs)
    return Config.of(values) if whole and {"num_warps", "num_stages"} <= set(values) else None
