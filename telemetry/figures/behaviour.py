"""Figures that belong to one kind of traffic: typing visitors, agents, prompts and replies."""

from telemetry.figures.scope import Scope
from telemetry.figures.totals import spread
from telemetry.metrics import EXPECTED_TOOL, VALID_TOOL_CALLS
from telemetry.records import CUT_BY_LIMIT, EventCode
from telemetry.results import Agents, InvalidCalls, Prompts, Replies, TimeShare, Typing, UnreadPosts
from telemetry.sql import FAILED, percentile, quote
from telemetry.store.db import Db
from telemetry.units import ratio

# What vLLM and llama.cpp say of a prompt that does not fit.
_OVER_CONTEXT = "regexp_matches(error, 'maximum context length|exceeds the available context size')"
_MOST_CHUNKS_PER_TOKEN = 1.5  # a stream with more is padded with chunks that hold no token
_MOST_PATHS = 10  # listed in a report
_MOST_PROBLEMS = 10  # listed in a report


def typing(db: Db, scope: Scope) -> Typing | None:
    """What visitors of the FPGA page felt at Enter. A blit counts as ready, and is never timed."""
    blits = db.value(f"SELECT count(*) FROM {scope.table('blits')}")
    enters = f"{scope.requests} WHERE kind = 'enter'"
    sent, failed = db.values(f"SELECT count(*), count(*) FILTER ({FAILED}) FROM {enters}")
    if not blits + sent:
        return None
    replayed = db.value(f"SELECT bool_or(scenario = 'replay') FROM runs WHERE {scope.runs}")  # it sends no blits
    return Typing(
        enters=blits + sent,
        blits=blits,
        ready_at_enter=None if replayed else ratio(blits, blits + sent),
        failed_enters=failed,
        enter_to_reply_ms=spread(db, "latency_ms", f"{enters} AND outcome = 'ok'"),
    )


def agents(db: Db, scope: Scope) -> Agents | None:
    tasks, calls = scope.table("tasks"), scope.table("tool_calls")
    task_count, expected, scored = db.values(f"SELECT count(*), {EXPECTED_TOOL.counts_sql} FROM {tasks}")
    valid, judged, call_count, cut = db.values(
        f"SELECT {VALID_TOOL_CALLS.counts_sql}, count(*), count(*) FILTER (problem = ?) FROM {calls}", CUT_BY_LIMIT
    )
    if not task_count and not call_count:
        return None
    completed, turns, total_ms, model_ms, tool_ms, human_ms = db.values(
        f"""SELECT count(*), avg(turns), sum(total_ms), sum(model_ms), sum(tool_ms), sum(human_ms)
            FROM {tasks} WHERE completed"""
    )
    return Agents(
        tasks=task_count,
        completed_tasks=completed,
        turns_per_task=turns,
        task_ms=spread(db, "total_ms", f"{tasks} WHERE completed"),
        time_share=TimeShare(ratio(model_ms, total_ms), ratio(tool_ms, total_ms), ratio(human_ms, total_ms)),
        tool_calls=call_count,
        valid_share=ratio(valid, judged),
        scored_tasks=scored,
        expected_tool_share=ratio(expected, scored),
        dispatch_lead_ms=spread(db, "lead_ms", calls),
        invalid_calls=db.structs(
            InvalidCalls,
            f"""SELECT tool, problem, count(*) AS calls FROM {calls} WHERE NOT valid AND problem NOT NULL
                GROUP BY ALL ORDER BY calls DESC, tool, problem LIMIT {_MOST_PROBLEMS}""",
        ),
        calls_cut_by_limit=cut,
        calls_with_unusable_schema=call_count - judged - cut,
    )


def prompts(db: Db, scope: Scope) -> Prompts:
    """How near our prompts came to the asked length, by the server's count, and how many did not fit."""
    return db.struct(
        Prompts,
        f"""SELECT {percentile("prompt_tokens / nullif(asked_prompt_tokens, 0)", 50)} AS length_ratio_p50,
            count(*) FILTER ((http_status = 400 AND {_OVER_CONTEXT}) OR asked_prompt_tokens + asked_output_tokens > (
                SELECT min((settings->>'context_tokens')::BIGINT) FROM runs WHERE {scope.runs})) AS over_context
            FROM {scope.requests}""",
    )


def replies(db: Db, scope: Scope) -> Replies:
    """Where only some lengths were forced, the ratio is of those."""
    got = percentile("output_tokens / nullif(asked_output_tokens, 0)", 50)
    is_forced = "coalesce(forced_length, asked_prompt_tokens NOT NULL) AND asked_output_tokens NOT NULL"
    is_padded = f"chunks > {_MOST_CHUNKS_PER_TOKEN} * output_tokens + 2"
    return db.struct(
        Replies,
        f"""SELECT coalesce({got} FILTER ({is_forced}), {got}) AS length_ratio_p50,
            count(*) FILTER ({is_forced}) > 0 AS length_was_forced, count(*) FILTER (NOT streamed) AS whole,
            count(*) FILTER (streamed AND output_tokens > 1 AND tpot_ms IS NULL) AS untimed,
            sum(r.chunks) FILTER ({is_padded}) AS chunks, sum(output_tokens) FILTER ({is_padded}) AS tokens
            FROM {scope.requests} r WHERE outcome = 'ok'""",
    )


def unread_posts(db: Db, scope: Scope) -> list[UnreadPosts]:
    """By path, the commonest first."""
    return db.structs(
        UnreadPosts,
        f"""SELECT subject AS path, count(*) AS requests,
            count(*) FILTER (coalesce(try_cast(text AS INT) >= 400, true)) AS failed FROM {scope.table("events")}
            WHERE code = {quote(EventCode.UNREAD_POST)}
            GROUP BY path ORDER BY requests DESC, path LIMIT {_MOST_PATHS}""",
    )
