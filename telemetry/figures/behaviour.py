"""Figures that belong to one kind of traffic: typing visitors, agents and prompts."""

from telemetry.figures.scope import FAILED, Scope
from telemetry.figures.totals import percentile, ratio, spread
from telemetry.store.db import Db, Row

OVER_CONTEXT = "regexp_matches(error, 'maximum context length|exceeds the available context size')"


def typing(db: Db, scope: Scope) -> Row | None:
    """What visitors of the FPGA page felt at Enter. A blit counts as ready, and is never timed."""
    blits = db.value(f"SELECT count(*) FROM {scope.table('blits')}")
    enters = f"{scope.requests} WHERE kind = 'enter'"
    missed = db.one(f"SELECT count(*) AS n, count(*) FILTER ({FAILED}) AS failed FROM {enters}")
    if not blits + missed["n"]:
        return None
    replayed = db.value(f"SELECT bool_or(scenario = 'replay') FROM runs WHERE {scope.runs}")  # it sends no blits
    return {
        "enters": blits + missed["n"],
        "blits": blits,
        "ready_at_enter": None if replayed else ratio(blits, blits + missed["n"]),
        "failed_enters": missed["failed"],
        "enter_to_reply_ms": spread(db, "latency_ms", f"{enters} AND outcome = 'ok'"),
    }


def agents(db: Db, scope: Scope) -> Row | None:
    sums = ", ".join(f"sum({p}_ms) FILTER (completed) AS {p}_ms" for p in ("model", "tool", "human", "total"))
    tasks = db.one(
        f"""SELECT count(*) AS tasks, count(*) FILTER (completed) AS completed, avg(turns) FILTER (completed) AS turns,
            count(picked_expected) AS scored, avg(picked_expected::INT) AS expected_share,
            {sums} FROM {scope.table("tasks")}"""
    )
    calls = db.one(f"SELECT count(*) AS n, avg(valid::INT) AS valid_share FROM {scope.table('tool_calls')}")
    if not tasks["tasks"] and not calls["n"]:
        return None
    return {
        "tasks": tasks["tasks"],
        "completed_tasks": tasks["completed"],
        "turns_per_task": tasks["turns"],
        "task_ms": spread(db, "total_ms", f"{scope.table('tasks')} WHERE completed"),
        "time_share": {part: ratio(tasks[f"{part}_ms"], tasks["total_ms"]) for part in ("model", "tool", "human")},
        "tool_calls": calls["n"],
        "valid_share": calls["valid_share"],
        "scored_tasks": tasks["scored"],
        "expected_tool_share": tasks["expected_share"],
        "dispatch_lead_ms": spread(db, "lead_ms", scope.table("tool_calls")),
    }


def prompts(db: Db, scope: Scope) -> Row:
    """How near our prompts came to the asked length, by the server's count, and how many did not fit."""
    return db.one(
        f"""SELECT {percentile("prompt_tokens / nullif(asked_prompt_tokens, 0)", 50)} AS length_ratio_p50,
            count(*) FILTER ((http_status = 400 AND {OVER_CONTEXT}) OR asked_prompt_tokens + asked_output_tokens > (
                SELECT min((settings->>'context_tokens')::BIGINT) FROM runs WHERE {scope.runs})) AS over_context
            FROM {scope.requests}"""
    )
