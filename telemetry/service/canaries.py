"""The spells in which a replica's canary was alarming. They hold no real request, so they may lie beside any other."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from telemetry.figures.scope import Scope
from telemetry.service.spells import Lane, Sign, Spell, State
from telemetry.store.db import Db


class _Probe(NamedTuple):
    replica: str
    is_alarming: bool
    at_s: float


def failed_canaries(db: Db, scope: Scope) -> Iterator[Spell]:
    """Each lasts until its replica next answers a round well. A probe that got no answer says nothing either way."""
    rows = db.tuples(
        f"""SELECT replica, coalesce(is_alarming, false), epoch(ts) FROM {scope.table("probes")}
            WHERE is_canary AND is_right NOT NULL ORDER BY replica, ts"""
    )
    for replica, probes in itertools.groupby(map(_Probe._make, rows), key=lambda probe: probe.replica):
        streaks = [list(streak) for _, streak in itertools.groupby(probes, key=lambda probe: probe.is_alarming)]
        for streak, next_streak in itertools.zip_longest(streaks, streaks[1:]):
            if streak[0].is_alarming:
                yield Spell(
                    state=State.FAILING,
                    lane=Lane(replica=replica),
                    start_s=streak[0].at_s,
                    end_s=next_streak[0].at_s if next_streak else streak[-1].at_s,
                    sign=Sign.CANARY,
                    is_over=bool(next_streak),
                    is_flawed=True,
                    counted=len(streak),
                )
