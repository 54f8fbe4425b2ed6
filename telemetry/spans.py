"""Joining spans of time that lie next to each other."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def join_neighbours(spans: Iterable[T], belong: Callable[[T, T], bool], merge: Callable[[T, T], T]) -> list[T]:
    """Takes spans in time order, and merges each into the one before it if the two `belong` together.

    The earlier of the two is the span as merged so far, so a chain of near neighbours becomes one span.
    """
    joined: list[T] = []
    for span in spans:
        if joined and belong(joined[-1], span):
            joined[-1] = merge(joined[-1], span)
        else:
            joined.append(span)
    return joined


def join_overlapping(spans: Iterable[tuple[float, float]], gap_s: float = 0) -> list[tuple[float, float]]:
    """Starts and ends, in any order. Those that are at most `gap_s` apart are joined too."""
    return join_neighbours(sorted(spans), lambda a, b: b[0] - a[1] <= gap_s, lambda a, b: (a[0], max(a[1], b[1])))
