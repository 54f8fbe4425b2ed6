"""What people add to a store by hand: runs' names, tags and notes, and clients' names."""

from collections.abc import Mapping

import msgspec

from telemetry.records import Event, EventCode, Run
from telemetry.store.db import Db


def client_names(db: Db) -> dict[str, str]:
    return dict(db.remembered("SELECT client, name FROM client_names ORDER BY client"))


def name_clients(db: Db, names: Mapping[str, str]) -> None:
    """An empty name takes the earlier one away."""
    for client, name in names.items():
        db.execute("DELETE FROM client_names WHERE client = ?", client)
        if name:
            db.execute("INSERT INTO client_names VALUES (?, ?)", client, name)


def save_labels(db: Db, run: Run) -> None:
    tags = msgspec.json.encode(run.tags or {}).decode()
    db.execute("UPDATE runs SET name = ?, tags = ? WHERE run_id = ?", run.name, tags, run.run_id)


def add_note(db: Db, run: Run, at_s: float, text: str) -> None:
    db.insert("events", run.run_id, [Event(at_s, "note", EventCode.NOTE, text)])
