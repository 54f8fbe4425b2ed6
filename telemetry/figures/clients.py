"""Who uses the server: figures for each client and each model, under the names that people gave them."""

from telemetry.figures.scope import Scope
from telemetry.metrics import ERROR_SHARE
from telemetry.results import Usage
from telemetry.sql import CACHED_SHARE, TIMED, percentile, quote
from telemetry.store.db import Db
from telemetry.store.labels import client_names

MOST_LISTED = 50
OTHERS = "(all others)"  # the row for those beyond `MOST_LISTED`
UNNAMED = "(unknown)"


def named(db: Db, expression: str) -> str:
    """SQL that turns a client into the name that the user gave it, if it has one."""
    cases = "".join(f" WHEN {quote(client)} THEN {quote(name)}" for client, name in client_names(db).items())
    return f"CASE {expression}{cases} ELSE {expression} END" if cases else expression


def sender_sql(db: Db, scope: Scope) -> str:
    """Who is held to account for a request: its client, or its visitor where that says more.

    A proxy's log has only a user agent for a client, and one shared key makes everybody the same client.
    """
    own_client = "if(log_role IS NULL, client, NULL)"
    [(tells_apart,)] = db.remembered(f"SELECT min({own_client}) != max({own_client}) FROM {scope.requests}")
    return named(db, f"coalesce({own_client}, visitor)" if tells_apart else "visitor")


def usage_by_client(db: Db, scope: Scope) -> dict[str, Usage]:
    return _usage(db, scope, named(db, "client")) if db.value(f"SELECT count(client) FROM {scope.requests}") else {}


def usage_by_model(db: Db, scope: Scope) -> dict[str, Usage]:
    return _usage(db, scope, "model") if db.value(f"SELECT count(model) FROM {scope.requests}") else {}


def _usage(db: Db, scope: Scope, name_sql: str) -> dict[str, Usage]:
    """The busiest first."""
    rows = f"(SELECT *, coalesce({name_sql}, {quote(UNNAMED)}) AS own_name FROM {scope.requests})"
    failed, ended = ERROR_SHARE.part_sql, ERROR_SHARE.whole_sql
    found = db.rows(
        f"""WITH listed AS (SELECT own_name, true AS is_listed FROM {rows} GROUP BY own_name
                ORDER BY count(*) DESC, own_name LIMIT {MOST_LISTED})
            SELECT if(is_listed, own_name, {quote(OTHERS)}) AS name, count(*) AS requests,
                sum(prompt_tokens) AS prompt_tokens, sum(output_tokens) AS output_tokens,
                {CACHED_SHARE} AS cached_share, count(*) FILTER ({failed}) AS failed,
                count(*) FILTER ({failed}) / nullif(count(*) FILTER ({ended}), 0) AS error_share,
                {percentile("ttft_ms", 95)} FILTER ({TIMED}) AS ttft_p95_ms,
                {percentile("latency_ms", 95)} FILTER ({TIMED}) AS latency_p95_ms
            FROM {rows} LEFT JOIN listed USING (own_name)
            GROUP BY name ORDER BY name = {quote(OTHERS)}, requests DESC, name"""
    )
    return {row.pop("name"): Usage(**row) for row in found}
