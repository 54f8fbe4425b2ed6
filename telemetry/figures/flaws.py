"""What was wrong with what the replies said."""

from telemetry.figures.scope import Scope
from telemetry.records import Flaw
from telemetry.results import CanaryFigures, CutPrompts, OtherName
from telemetry.sql import percentile, quote
from telemetry.store.db import Db

_MOST_NAMES = 10


def flaw_counts(db: Db, scope: Scope) -> tuple[int, dict[Flaw, int]]:
    """How many replies were checked, and a count for each flaw. Where none was checked, no count is known."""
    counts = dict(db.tuples(f"SELECT flaw, count(*) FROM {scope.requests} WHERE checked GROUP BY flaw"))
    return sum(counts.values()), {flaw: counts.get(flaw, 0) for flaw in Flaw} if counts else {}


def cut_prompts(db: Db, scope: Scope) -> CutPrompts | None:
    counted, sent = db.values(
        f"""SELECT {percentile("prompt_tokens", 50)}, {percentile("asked_prompt_tokens", 50)} FROM {scope.requests}
            WHERE flaw = {quote(Flaw.PROMPT_CUT)}"""
    )
    return CutPrompts(counted, sent) if counted else None


def other_names(db: Db, scope: Scope) -> list[OtherName]:
    """Fallbacks first."""
    return db.structs(
        OtherName,
        f"""SELECT model AS asked, answered_by, flaw IS NOT DISTINCT FROM {quote(Flaw.OTHER_MODEL)} AS fell_back,
            count(*) AS requests FROM {scope.requests} WHERE answered_by NOT NULL OR flaw = {quote(Flaw.OTHER_MODEL)}
            GROUP BY ALL ORDER BY fell_back DESC, requests DESC, asked, answered_by LIMIT {_MOST_NAMES}""",
    )


def canaries(db: Db, scope: Scope) -> list[CanaryFigures]:
    return db.structs(
        CanaryFigures,
        f"""SELECT replica, count(*) AS probes, count(*) - count(is_right) AS unanswered,
            count(*) FILTER (is_right) AS "right", count(*) FILTER (is_alarming) AS alarming
            FROM {scope.table("probes")} WHERE is_canary GROUP BY replica ORDER BY replica""",
    )
