"""What sets a chosen span apart."""

from random import Random

import pytest

from reports.analysis.diagnosis.apart import span_differences
from reports.analysis.diagnosis.postmortem import diagnose
from support.rows import T0, plant
from support.served import END_S, START_S, B, served
from telemetry.figures.scope import Scope


def context_of(db, rows):
    run = plant(db, requests=rows)
    return diagnose(db, [run], Scope.of(run)).context


def found(context, start_s=START_S, end_s=END_S):
    return [(d.grouping, d.name, d.trait) for d in span_differences(context, T0 + start_s, T0 + end_s).differences]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"change": lambda job, _: {"slower": 3} if job["replica"] == B else None}, ("replica", B, "latency")),
        ({"change": lambda job, _: {"status": 500} if job["replica"] == B else None}, ("replica", B, "failed")),
        ({"change": lambda *_: {"replica": B}}, ("replica", B, "share")),
        ({"change": lambda *_: {"prompt": 3000, "cached": 2800}}, (None, "", "prompt_tokens")),
        ({"change": lambda *_: {"cached": 0}}, (None, "", "cached")),
        ({"extra": [(START_S + n, "greedy") for n in range(100)]}, ("client", "greedy", "share")),
    ],
)
def test_the_planted_difference_is_named(db, fault, expected):
    assert expected in found(context_of(db, served(**fault)))


def test_so_is_a_kind_that_came_only_then(db):
    rows = served()
    for row in rows[::2]:
        row.kind = "agent" if START_S <= row.sent_at - T0 < END_S else row.kind
    assert ("kind", "agent", "share") in found(context_of(db, rows))


@pytest.mark.e2e
def test_ordinary_spans_differ_in_nothing_and_a_tiny_one_is_unknown(db):
    context, random = context_of(db, served()), Random(1)
    starts_s = [random.uniform(0, 700) for _ in range(40)]
    assert [one for at_s in starts_s for one in found(context, at_s, at_s + random.uniform(30, 200))] == []
    assert span_differences(context, T0 + 10, T0 + 12) is None
