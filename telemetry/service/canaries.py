"""The spells in which a replica's canary was alarming. They hold no real request, so they may lie beside any other."""

import itertools
from collections.abc import Iterator

from telemetry.figures.scope import Scope
from telemetry.service.spells import Lane, Sign, Spell, State
from telemetry.store.db import Db


def failed_canaries(db: Db, scope: Scope) -> Iterator[Spell]:
    """Each lasts until its replica next answers a round well. A probe that got no answer says nothing either way."""
    probes = db.tuples(
        f"""SELECT replica, coalesce(is_alarming, false), epoch(ts), is_right FROM {scope.table("probes")}
            WHERE is_canary AND is_right NOT NULL ORDER BY replica, ts"""
    )
    for replica, own in itertools.groupby(probes, key=lambda probe: probe[0]):
        rows = [list(row) for _, row in itertools.groupby(own, key=lambda probe: probe[1])]
        for row, later in itertools.zip_longest(rows, rows[1:]):
            if row[0][1]:
                yield Spell(
                    state=State.FAILING,
                    lane=Lane(replica=replica),
                    start_s=row[0][2],
                    end_s=later[0][2] if later else row[-1][2],
                    sign=Sign.CANARY,
                    is_over=bool(later),
                    is_flawed=True,
                    counted=len(row),
                )
