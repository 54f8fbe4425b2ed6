"""Brings an older store up to date. `schema.py` has each step's SQL, and this has what SQL cannot do."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from telemetry.privacy import LOG_KEY_CHARS, Pseudonyms, salts_of
from telemetry.sql import quote
from telemetry.store.personal import hide_in_events, hide_visitor, pseudonyms_of, rewrite
from telemetry.store.schema import MIGRATIONS
from telemetry.store.unanswered import mark_unanswered_sql
from telemetry.store.unversioned_results import give_results_a_version

if TYPE_CHECKING:
    from telemetry.store.db import Db

_WITHOUT_SALT, _WRITTEN_ANEW = 8, 9
_REQUEST_TABLES = ("requests", "open_requests", "other_requests")


def make_tables(db: "Db", version: int | None = None) -> None:
    """In an empty database, as they were at that version, or as they are."""
    scripts = MIGRATIONS[:version]
    with db.transaction():
        db.execute(";".join(scripts))
        db.execute(f"UPDATE meta SET schema_version = {len(scripts)}")


def migrate_file(db: "Db", version: int, store: Path) -> None:
    """It may put another file in the store's place, so open the store again afterwards."""
    if version < _WITHOUT_SALT:
        salt, is_in_use = db.values("SELECT visitor_salt, EXISTS (FROM imports) FROM meta")
        salts_of(store, salt, is_in_use)
    if version < _WRITTEN_ANEW:
        migrate(db, version, store, _WRITTEN_ANEW - 1)
        _write_anew(db, store.resolve())
    else:
        migrate(db, version, store)


def migrate(db: "Db", version: int, store: Path, last: int | None = None) -> None:
    """The rows are hashed with the salt of `store`, which need not be the database that they are in."""
    scripts = MIGRATIONS[:last]
    for number, script in enumerate(scripts[version:], version + 1):
        with db.transaction():
            db.execute(f"{script}; UPDATE meta SET schema_version = {number}")
            if number == _WITHOUT_SALT:
                _salt_log_keys(db, pseudonyms := pseudonyms_of(db, store))
                _hide_in_imports(db, pseudonyms)
                update_journalled_rows(db, pseudonyms, "true")
            if number == len(scripts):  # what is worked out from the rows follows today's rule
                db.execute(mark_unanswered_sql("true"))


def _salt_log_keys(db: "Db", pseudonyms: Pseudonyms) -> None:
    """As `Pseudonyms.log_key` does. A request with no id of its own has one that starts with its key."""
    salted = f"left(sha256($1 || log_key), {LOG_KEY_CHARS})"
    for table in ("requests", "other_requests"):
        db.execute(
            f"""UPDATE {table} SET log_key = {salted}, request_id =
                    if(starts_with(request_id, log_key), {salted} || request_id[{LOG_KEY_CHARS + 1}:], request_id)
                WHERE log_key NOT NULL AND log_role NOT NULL""",
            pseudonyms.salt,
        )
    db.execute(
        f"""UPDATE imports SET unfinished_id = left(sha256($1 || left(unfinished_id, {LOG_KEY_CHARS})), {LOG_KEY_CHARS})
                || unfinished_id[{LOG_KEY_CHARS + 1}:]
            WHERE log_role = 'proxy_access' AND regexp_matches(unfinished_id, '^[0-9a-f]{{{LOG_KEY_CHARS}}}(-|$)')""",
        pseudonyms.salt,
    )
    db.execute("UPDATE imports SET salt_id = ? WHERE salt_id NOT NULL", pseudonyms.salt_id)


def _hide_in_imports(db: "Db", pseudonyms: Pseudonyms) -> None:
    """An access log's visitor is hashed already, or was kept on purpose. A table's or a gateway's may be anything."""
    from_a_table = "log_role IS NULL AND run_id IN (SELECT run_id FROM runs WHERE source = 'import')"
    db.execute(f"CREATE TEMP TABLE _visitors AS SELECT rowid AS id, visitor AS was FROM requests WHERE {from_a_table}")
    hidden = rewrite(db, "requests", "visitor", from_a_table, lambda visitor: hide_visitor(pseudonyms, visitor))
    # A row that came with no id has one that is made of its cells.
    db.execute(
        """UPDATE requests SET request_id = replace(request_id, was, visitor) FROM _visitors
            WHERE requests.rowid = id AND was != visitor;
           DROP TABLE _visitors"""
    )
    hidden |= rewrite(db, "requests", "visitor", "log_role NOT NULL", lambda name: hide_visitor(pseudonyms, name, True))
    rewrite(db, "client_names", "client", "true", lambda client: hidden.get(client, client))
    for (run_id,) in db.tuples("SELECT DISTINCT run_id FROM events WHERE log_role NOT NULL"):
        hide_in_events(db, pseudonyms, "events", run_id)


def update_journalled_rows(db: "Db", pseudonyms: Pseudonyms, runs: str) -> None:
    """The part of step 8 that rows from an older journal need too. `runs` is a condition on their `run_id`."""
    hidden: dict[str, str] = {}
    for table in _REQUEST_TABLES:
        hidden |= rewrite(db, table, "client", runs, pseudonyms.name)
    rewrite(
        db, "client_names", "client", "true", lambda client: hidden.get(client) or pseudonyms.without_emails(client)
    )

    def hide(text: str) -> str:
        for name in (name for name in hidden if name in text):
            text = text.replace(name, hidden[name])
        return pseudonyms.without_emails(text)

    rewrite(db, "events", "text", f"{runs} AND source = 'tidegauge'", hide)  # alerts name clients
    rewrite(db, "results", "figures", "version IS NULL", hide)
    give_results_a_version(db)


def _write_anew(db: "Db", store: Path) -> None:
    """Closes `db`. Until then the new file is locked too, or closing could remove a log that is another process's."""
    draft = store.with_name(f"{store.name}.rewritten")  # only the store's one writer can be here
    leftovers = (draft, Path(f"{draft}.wal"))
    try:
        for path in leftovers:
            path.unlink(missing_ok=True)
        own = db.value("SELECT current_database()").replace('"', '""')
        db.execute(f"CHECKPOINT; ATTACH {quote(draft)} AS tidegauge_rewritten")
        db.execute(f'COPY FROM DATABASE "{own}" TO tidegauge_rewritten')
        db.execute(f"UPDATE tidegauge_rewritten.meta SET schema_version = {_WRITTEN_ANEW}")
        db.execute("CHECKPOINT tidegauge_rewritten; DETACH tidegauge_rewritten")
        shutil.copymode(store, draft)
        with suppress(PermissionError):
            os.chown(draft, store.stat().st_uid, store.stat().st_gid)
        with draft.open("r+b") as new:
            fcntl.lockf(new, fcntl.LOCK_EX)
            draft.replace(store)
            db.connection.close()
    finally:
        for path in leftovers:
            with suppress(OSError):
                path.unlink()
