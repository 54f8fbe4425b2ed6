"""Keeping a store in order by hand: names, tags, notes and deletions."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from reports.render.console import say, warn
from telemetry.errors import BadInput
from telemetry.figures.clients import usage_by_client
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.figures.summary import run_listing
from telemetry.moments import parse_moment, parse_span
from telemetry.privacy import Pseudonyms, salts_of
from telemetry.records import Run, RunSource, RunStatus
from telemetry.results import ListedRun, Usage
from telemetry.sql import is_one_of
from telemetry.store import labels
from telemetry.store.access import find_history, find_run, list_runs, peek_runs, reading, writing
from telemetry.store.db import Db
from telemetry.store.pruning import drop_run
from telemetry.units import iso
from tidegauge.workflows.runs import parse_tags

_MOST_NAME_CHARS = 100
_MOST_NOTE_CHARS = 500


def say_if_name_is_taken(
    store: Path, name: str | None, own_id: str | None = None, source: RunSource | None = None
) -> None:
    if warning := name_warning(store, name, own_id, source):
        say(warning)


def name_warning(
    store: Path, name: str | None, own_id: str | None = None, source: RunSource | None = None
) -> str | None:
    """What to say if another run has that name. `own_id` is the run's own, if it is in the store already."""
    continued = source if source in (RunSource.RECORD, RunSource.WATCH) else None
    runs = [run for run in peek_runs(store) if run.name == name] if name else []
    named = [run.run_id for run in runs if run.run_id == own_id or run.source is not continued]
    if not (others := [run_id for run_id in named if run_id != own_id]):
        return None
    if own_id and named[0] != own_id:
        return f"The name '{name}' still points to the newer run {named[0]}. This one is {own_id}."
    return f"The name '{name}' now points to the new run. The one that had it is still there, as {others[0]}."


def tagged_runs(store: Path, tags: Sequence[str]) -> list[ListedRun]:
    """Those with every tag. A key alone matches any value."""

    def has(run: Run, tag: str) -> bool:
        key, equals, value = tag.partition("=")
        return key in (run.tags or {}) and (not equals or (run.tags or {})[key] == value)

    with reading(store) as db:
        return [listed for listed in run_listing(db) if all(has(listed.run, tag) for tag in tags)]


@contextmanager
def _changing(store: Path) -> Iterator[Db]:
    with reading(store):  # which refuses a store that is not there, where a writer would make one
        pass
    with writing(store) as db, db.transaction():
        yield db


def _checked(text: str, what: str, most_chars: int) -> str:
    if not 0 < len(text.strip()) <= most_chars:
        raise BadInput(f"{what} must have 1 to {most_chars} characters.")
    return text.strip()


def rename_run(store: Path, reference: str, name: str) -> Run:
    with _changing(store) as db:
        runs = list_runs(db, is_one_of("run_id", find_history(db, reference).run_ids))
        for run in runs:
            run.name = _checked(name, "NAME", _MOST_NAME_CHARS)
            labels.save_labels(db, run)
    run = runs[0]
    say_if_name_is_taken(store, run.name, run.run_id, run.source)
    return run


def tag_run(store: Path, reference: str, added: list[str], removed: Sequence[str]) -> Run:
    if not added and not removed:
        raise BadInput("Give a tag as KEY=VALUE, or --remove KEY.")
    with _changing(store) as db:
        run = find_run(db, reference)
        if absent := [key for key in removed if key not in (run.tags or {})]:
            raise BadInput(f"--remove: {run.title} has no tag '{absent[0]}'.")
        run.tags = {key: value for key, value in (run.tags or {}).items() if key not in removed} | parse_tags(added)
        labels.save_labels(db, run)
    return run


def note_run(store: Path, reference: str, text: str, at: str | None) -> tuple[Run, float]:
    """Left unsaid, the time is now for a run that is going, and else the run's start."""
    with _changing(store) as db:
        run = find_history(db, reference)
        start_s, now_s = run.began_s, time.time()
        first_s, last_s = extent(db, Scope(run.run_ids)) or (start_s, start_s)
        is_live = run.status is RunStatus.RUNNING
        first_s = min(first_s, start_s)
        last_s = now_s if is_live else max(last_s, run.ended_at or 0)
        at_s = parse_moment(at, "--at", (start_s, last_s)) or (now_s if is_live else first_s)
        if not first_s - 1 <= at_s <= last_s + 1:
            raise BadInput(f"--at is outside the run, which lasts from {iso(round(first_s))} to {iso(round(last_s))}.")
        labels.add_note(db, run, at_s, _checked(text, "TEXT", _MOST_NOTE_CHARS))
    return run, at_s


def delete_runs(store: Path, references: Sequence[str], confirm: Callable[[list[ListedRun]], None]) -> list[Run]:
    """The store is not held while `confirm` waits for a person."""
    with reading(store) as db:
        ids = {find_run(db, reference).run_id for reference in references}
        chosen = [listed for listed in run_listing(db) if listed.run.run_id in ids]
    if live := [listed.run for listed in chosen if listed.run.status is RunStatus.RUNNING]:
        raise BadInput(f"{live[0].title} is still going. Stop it first.")
    confirm(chosen)
    with _changing(store) as db:
        for run_id in ids:
            drop_run(db, run_id)
    return [listed.run for listed in chosen]


def clients_of(store: Path, reference: str | None, since: str | None, namings: Sequence[str]) -> dict[str, Usage]:
    """Of one run, or of all."""
    if namings:
        with _changing(store) as db:
            for text in namings:
                labels.name_clients(db, _naming(db, store, text))
    with reading(store) as db:
        run_ids = (
            find_history(db, reference).run_ids
            if reference
            else tuple(run.run_id for run in list_runs(db) if not run.is_predicted)
        )
        return usage_by_client(db, Scope(run_ids, parse_span(since, None, None)[0])) if run_ids else {}


def _naming(db: Db, store: Path, text: str) -> dict[str, str]:
    """The name for each of the forms in which that client is stored."""
    pseudonyms, names = Pseudonyms(salts_of(store)), labels.client_names(db)

    def forms_of(client: str) -> list[str]:
        """A client that has a name is listed by that, so that is what people will give."""
        named = [own for own, given in names.items() if client in (own, given)]
        return named or _in_use(db, [client, pseudonyms.name(client), *pseudonyms.every_pseudonym("v", client)])

    # A user agent may hold an equals sign, and so may a name.
    splits = [(text[: sign.start()].strip(), text[sign.end() :].strip()) for sign in re.finditer("=", text)]
    first_split = splits[0] if splits else ("", "")
    client, name = next((split for split in reversed(splits) if forms_of(split[0])), first_split)
    if not client or len(name) > _MOST_NAME_CHARS:
        raise BadInput("--name: write it as CLIENT=NAME, or as '${VARIABLE}=NAME' for the key in a variable.")
    if variable := re.fullmatch(r"\$\{(\w+)\}", client):
        if not (key := os.environ.get(variable[1], "").strip()):
            raise BadInput(f"--name: the environment variable {variable[1]} is not set.")
        forms = _forms_of_key(pseudonyms, key)
        if name and not _in_use(db, forms):
            warn(f"The key in {variable[1]} matches no client in this store. It gets its name if it is seen later.")
        return dict.fromkeys(forms, name)
    if not (forms := forms_of(client)):
        raise BadInput(
            "--name: the store has no such client; 'tidegauge clients' lists them. A key is never stored: to name one, "
            "write '${VARIABLE}=NAME'."
        )
    return dict.fromkeys(forms, name)


def _forms_of_key(pseudonyms: Pseudonyms, key: str) -> list[str]:
    """A gateway's log has the key or its SHA-256, and its rows have that as their client and as their visitor."""
    logged = (key, hashlib.sha256(key.encode()).hexdigest())
    return [form for text in logged for prefix in ("key", "v") for form in pseudonyms.every_pseudonym(prefix, text)]


def _in_use(db: Db, forms: Sequence[str]) -> list[str]:
    return [form for form in dict.fromkeys(forms) if db.exists("FROM requests WHERE ? IN (client, visitor)", form)]
