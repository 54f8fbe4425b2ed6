"""A grid's plan, and how its requests are marked. The workers send by it, and the analysis reads by it."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

# The kinds of its requests
WARMUP, CONTEXT, MEASURED = "warmup", "context", "measured"


class Trial(NamedTuple):
    """One repeat of one cell."""

    depth: int
    users: int
    repeat: int

    def session_id(self, user: int) -> str:
        return f"d{self.depth}-c{self.users}-r{self.repeat}-u{user}"


class GridPlan(msgspec.Struct, kw_only=True):
    depths: list[int]
    users: list[int]
    prompt_tokens: int
    output_tokens: int
    repeats: int
    too_deep: list[int] = []  # asked for, and past the model's context

    def trials(self) -> Iterator[Trial]:
        """Each round takes every cell once, and begins further on, so that no cell always meets a hotter machine."""
        cells = [(depth, users) for depth in self.depths for users in self.users]
        for repeat in range(self.repeats):
            first = round(repeat * len(cells) / self.repeats) % len(cells)
            for depth, users in cells[first:] + cells[:first]:
                yield Trial(depth, users, repeat)
