"""Takes people's addresses and names out of rows in bulk: of those that an import has staged, or that were stored."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from telemetry.privacy import Pseudonyms, addresses_in, salts_of
from telemetry.sql import quote

if TYPE_CHECKING:
    from telemetry.store.db import Db

_MAY_BE_PERSONAL = r"@|%40|\d\.\d+\.\d+\.\d|:[0-9A-Fa-f]*:"


def pseudonyms_of(db: "Db", store: Path) -> Pseudonyms:
    salts = salts_of(store)
    if len(salts) == 1:
        return Pseudonyms(salts)
    stored = " UNION ".join(
        f"SELECT DISTINCT {column} FROM {table} WHERE log_role NOT NULL"
        for table in ("requests", "other_requests")
        for column in ("visitor", "client")
    )
    return Pseudonyms(salts, {name for (name,) in db.tuples(f"{stored} UNION SELECT client FROM client_names")})


def rewrite(db: "Db", table: str, column: str, where: str, change: Callable[[str], str]) -> dict[str, str]:
    """Passes each distinct value through `change`. Returns those that changed."""
    values = db.tuples(f"SELECT DISTINCT {column} FROM {table} WHERE {column} NOT NULL AND ({where})")
    changed = {value: new for (value,) in values if (new := change(value)) != value}
    if changed:
        db.execute("CREATE OR REPLACE TEMP TABLE _changed (run_id VARCHAR, was VARCHAR, becomes VARCHAR)")
        db.insert("_changed", "", [{"was": was, "becomes": becomes} for was, becomes in changed.items()])
        db.execute(
            f"""UPDATE {table} SET {column} = c.becomes FROM (SELECT was, becomes FROM _changed) c
                WHERE {column} = c.was AND ({where})"""
        )
    return changed


def hide_visitor(pseudonyms: Pseudonyms, visitor: str, keep_addresses: bool = False) -> str:
    """A table may call its visitors anything. An address gets the hash that it would in an access log."""
    if any(match[0] == visitor for match in addresses_in(visitor)):
        return visitor if keep_addresses else pseudonyms.visitor(visitor)
    return pseudonyms.name(visitor)


def hide_in_events(db: "Db", pseudonyms: Pseudonyms, events: str, run_id: str, keep_addresses: bool = False) -> None:
    """For the lines of a run's logs, in the table `events`. The addresses of its servers are left to be read."""
    where = f"run_id IN ('', {quote(run_id)}) AND log_role NOT NULL"
    if not db.exists(
        f"FROM {events} WHERE {where} AND regexp_matches(concat(text, ' ', subject), ?)", _MAY_BE_PERSONAL
    ):
        return
    kept = _addresses_in_clear(db, pseudonyms, events, run_id)

    def hide(text: str) -> str:
        text = pseudonyms.without_emails(text)
        return text if keep_addresses else pseudonyms.without_addresses(text, kept)

    for column in ("text", "subject"):
        rewrite(db, events, column, f"{where} AND regexp_matches({column}, {quote(_MAY_BE_PERSONAL)})", hide)


def _addresses_in_clear(db: "Db", pseudonyms: Pseudonyms, events: str, run_id: str) -> set[str]:
    """Those of the run's replicas and hosts, and of visitors whose addresses it was asked to keep.

    An event's subject is a server, unless it is a unit that systemd started for one connection, as in sshd@ADDRESS.
    """
    own = f"run_id IN ('', {quote(run_id)})"
    names = db.tuples(
        f"""SELECT DISTINCT backend FROM requests WHERE {own} UNION SELECT DISTINCT attempts FROM requests WHERE {own}
            UNION SELECT DISTINCT visitor FROM requests WHERE {own}
            UNION SELECT DISTINCT replica FROM samples WHERE {own}
            UNION SELECT DISTINCT host FROM gpu_samples WHERE {own} UNION SELECT target FROM runs WHERE {own}
            UNION SELECT subject FROM (FROM events UNION ALL FROM {events})
                WHERE {own} AND NOT contains(subject, '@')"""
    )
    found = {match[0] for (name,) in names for match in addresses_in(name or "")}
    # A line that is read again must come out as it did before, or it would be stored twice.
    hidden = f"SELECT DISTINCT unnest(regexp_extract_all(text, 'v-[0-9a-f]+')) FROM events WHERE {own}"
    was_hidden = {pseudonym for (pseudonym,) in db.tuples(f"{hidden} AND code != 'metrics_via_proxy'")}
    return {address for address in found if pseudonyms.visitor(address) not in was_hidden}
