"""Pieces of SQL that many queries share. It imports no database, so Locust's processes can load it too."""

import json
import re
from collections.abc import Iterable, Mapping

from telemetry.records import (
    CUT_OFF_REASONS,
    FAILURES,
    OTHER_WORK_FLAWS,
    Cancellation,
    GeneratorFault,
    LogRole,
    Outcome,
)


def quote(text: object) -> str:
    """A string literal, for the places that take no parameter."""
    return "'" + str(text).replace("\0", "").replace("'", "''") + "'"


def is_one_of(column: str, values: Iterable[object]) -> str:
    return f"{column} IN ({', '.join(map(quote, values))})"


def second_of(column: str) -> str:
    """The whole Unix second that a timestamp falls in."""
    return f"(epoch_us({column}) // 1000000)"


def percentile(expression: str, percent: float) -> str:
    """Nearest rank, as SQL. The share is a decimal literal, so that DuckDB finds the rank without rounding."""
    return f"quantile_disc({expression}, {percent / 100:.6f})"


# About one row of `requests`
UNANSWERED = "(unanswered IS TRUE)"  # `store/unanswered.py` has the rule
FAILED = f"({is_one_of('outcome', FAILURES)} OR {UNANSWERED})"
ANSWERED_OR_FAILED = f"({is_one_of('outcome', (Outcome.OK, *FAILURES))} OR {UNANSWERED})"
OTHER_WORK = f"coalesce({is_one_of('flaw', OTHER_WORK_FLAWS)}, false)"
TIMED = f"(outcome = 'ok' AND NOT {OTHER_WORK})"  # its times count
STALLED = f"outcome = 'cancelled' AND error = {quote(Cancellation.STALLED_AT_STOP)}"
CUT_OFF = f"(outcome = 'cancelled' AND coalesce({is_one_of('error', sorted(CUT_OFF_REASONS))}, false))"
GENERATOR_FAULT = f"coalesce({is_one_of('error', GeneratorFault)}, false)"
SERVER_FAILED = f"({FAILED} AND NOT {GENERATOR_FAULT})"
SERVICE = "concat((api IS NOT DISTINCT FROM 'embeddings')::INT, model)"  # a digit for the kind of API, then the model
# A 502 has no backend, but its last attempt says which replica failed it, if any was left to try.
_LAST_TRIED = "string_split(attempts, ', ')[-1]"
REPLICA = f"coalesce(backend, if(contains({_LAST_TRIED}, ':'), {_LAST_TRIED}, NULL))"
START_US = "epoch_us(sent_at)"
END_US = "epoch_us(sent_at) + round(latency_ms * 1000)::BIGINT"
LAST_SEEN_US = f"coalesce({END_US}, {START_US})"  # a combined log has no latency
LONGEST_REQUEST_S = 3600  # how far back to look for a request that was still open
WAITED_MS = "coalesce(ttft_ms, latency_ms)"  # until anything came, whatever the reply's length

# Over rows of `requests`
CACHED_SHARE = "sum(cached_tokens) / nullif(sum(prompt_tokens) FILTER (cached_tokens IS NOT NULL), 0)"

FROM_ACCESS_LOG = f"log_role = {quote(LogRole.PROXY_ACCESS)}"


def plain_pattern(pattern: str) -> str:
    """A Python pattern as a literal for DuckDB, which never backtracks far, and so has no possessive forms."""
    return quote(re.sub(r"(?<!\\)([*+])\+", r"\1", pattern))


def named_groups(text: str, pattern: str) -> str:
    """A struct of the pattern's groups, which must all have names. They are empty where it does not match."""
    return f"regexp_extract({text}, {plain_pattern(pattern)}, {list(re.compile(pattern).groupindex)})"


def json_fields(text: str, shape: Mapping[str, object]) -> str:
    """A struct of that shape, which is NULL where the text is no JSON object."""
    may_be_one = f"starts_with({text}, '{{') AND ends_with({text}, '}}')"
    return f"try(from_json(if({may_be_one}, {text}, NULL), {quote(json.dumps(shape))}))"
