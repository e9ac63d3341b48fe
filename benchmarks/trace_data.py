"""Generated request traces for the trace benchmarks."""

from __future__ import annotations

import random
from pathlib import Path

BLOCK_SIZE = 16
_OPEN_SESSIONS = 2000
_SYSTEM_PROMPTS = 8


def write_sessions(
    path: Path, requests: int, system_blocks: int, turn_blocks: int, turns: int
) -> tuple[int, int]:
    """Interleaved chats with chained ids. Returns the block references and the distinct blocks.

    Each starts with one of a few system prompts, and each turn adds about `turn_blocks` blocks.
    """
    draw = random.Random(0)
    distinct, references = _SYSTEM_PROMPTS * system_blocks, 0
    sessions: dict[int, tuple[int, int, str, int]] = {}
    with path.open("w") as file:
        for chat in range(requests):
            slot = draw.randrange(_OPEN_SESSIONS)
            if slot not in sessions:
                first = draw.randrange(_SYSTEM_PROMPTS) * system_blocks
                prompt = ", ".join(map(str, range(first, first + system_blocks)))
                sessions[slot] = -1, turns, prompt, system_blocks
            parent, left, ids, count = sessions.pop(slot)
            added = draw.randint(1, 2 * turn_blocks - 1)
            ids = ", ".join([ids, *map(str, range(distinct, distinct + added))])
            count += added
            if left > 1:
                sessions[slot] = chat, left - 1, ids, count
            distinct, references = distinct + added, references + count
            file.write(
                f'{{"chat_id": {chat}, "parent_chat_id": {parent}, "timestamp": {chat / 8}, '
                f'"input_length": {count * BLOCK_SIZE}, "output_length": {draw.randint(1, 500)}, '
                f'"hash_ids": [{ids}]}}\n'
            )
    return references, distinct
