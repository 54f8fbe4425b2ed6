"""Runs of moments that lie close together, found in the store."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from telemetry.spans import join_neighbours
from telemetry.store.db import Db


@dataclass
class Stretch:
    subject: str
    start_s: float
    end_s: float
    moments: int
    aggregates: tuple[Any, ...]


def stretches(db: Db, moments: str, gap_s: float, *aggregates: str) -> list[Stretch]:
    """Joins rows of `subject` and `at_s` that are at most `gap_s` apart.

    This is `join_neighbours` for rows that are too many to fetch. A property test holds the two equal.
    """
    window = "OVER (PARTITION BY subject ORDER BY at_s)"
    rows = db.tuples(
        f"""SELECT subject::VARCHAR, min(at_s) AS start_s, max(at_s), {", ".join(("count(*)", *aggregates))}
            FROM (SELECT *, sum(fresh) {window} AS stretch FROM (
                SELECT *, coalesce(at_s - lag(at_s) {window} > {gap_s}, true)::INT AS fresh FROM ({moments})))
            GROUP BY subject, stretch ORDER BY start_s, subject"""
    )
    return [Stretch(subject, start_s, end_s, count, tuple(rest)) for subject, start_s, end_s, count, *rest in rows]


def joined(stretches: Iterable[Stretch], belong: Callable[[Stretch, Stretch], bool]) -> list[Stretch]:
    """Neighbours that `belong` together become one stretch. Its first aggregate is added up, and the rest are kept."""

    def merge(first: Stretch, second: Stretch) -> Stretch:
        summed = tuple(a + b for a, b in zip(first.aggregates[:1], second.aggregates[:1], strict=True))
        moments = first.moments + second.moments
        return replace(first, end_s=second.end_s, moments=moments, aggregates=summed + first.aggregates[1:])

    return join_neighbours(stretches, belong, merge)
