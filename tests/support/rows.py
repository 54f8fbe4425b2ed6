"""Planting rows in a store."""

import os

import msgspec

from telemetry.records import Request, Run
from telemetry.store.unanswered import mark_unanswered_sql

T0 = 1_798_000_000


def request(at_s, latency_ms=100.0, outcome="ok", kind="chat", request_id=None, **fields):
    request_id = request_id or f"r{at_s}-{os.urandom(4).hex()}"
    return Request(request_id, T0 + at_s, kind, outcome, latency_ms=latency_ms, **fields)


def plant(db, run_id="run", run=None, **tables):
    usual = {"run_id": run_id, "source": "import", "created_at": T0, "status": "finished", "started_at": T0}
    record = msgspec.convert(usual | (run or {}), Run)
    db.insert("runs", run_id, [record])
    for table, records in tables.items():
        db.insert(table, run_id, records)
    db.execute(mark_unanswered_sql("true"))
    return record
