"""Getting a trace, or a stored run, ready to replay."""

import math
from pathlib import Path
from typing import IO

from loadgen.plan import TraceSpan
from loadgen.scenario import SYNTHETIC_OUTPUT_TOKENS, SYNTHETIC_PROMPT_TOKENS
from loadgen.traffic.arrivals import Stage
from loadgen.traffic.spool import spool
from loadgen.traffic.traces import Rows, TraceRow, read_trace
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.files.times import TimeReader, parse_date_order
from telemetry.records import REFUSED_SOCKET, LoadModel, ServerProtocol
from telemetry.store.access import reading_run
from telemetry.units import parse_duration_s
from tidegauge.workflows.load_tests.planning import Planned


def prepare_trace(planned: Planned, store: Path, file: IO[bytes]) -> None:
    load, plan = planned.load, planned.plan
    from_s = parse_duration_s(load.trace_from or 0, "--trace-from")
    to_s = math.inf if load.trace_to is None else parse_duration_s(load.trace_to, "--trace-to")
    if to_s <= from_s:
        raise BadInput("--trace-to must be later than --trace-from. Both count from the trace's first row.")
    if load.trace:
        form, rows = read_trace(Path(load.trace), TimeReader(date_order=parse_date_order(load.date_order)))
    else:
        form, rows = "run", _stored_rows(planned, store)
    spooled = spool(rows, file, load.trace or f"The run '{load.from_run}'", from_s, to_s, load.copies)
    plan.trace = TraceSpan(spooled.rows, spooled.duration_s, load.speed, load.loop)
    planned.extra_settings["trace_checksum"] = spooled.checksum
    if spooled.without_output:
        planned.notes.append(
            f"{spooled.without_output:,} rows of the trace have no output (they failed) and were not sent."
        )
    if form == "ShareGPT" and plan.model == LoadModel.TRACE:
        plan.model, plan.stages = LoadModel.RATE, [Stage(load.speed, load.speed)]
        planned.notes.append(f"ShareGPT has no times, so {load.speed:g} conversations started a second. See --rate.")


def _stored_rows(planned: Planned, store: Path) -> Rows:
    """A request that did not finish asks for what it had asked for then."""
    guessed = 0
    with reading_run(store, planned.load.from_run) as (db, run):
        cursor = db.connection.execute(
            f"""SELECT epoch(sent_at) - coalesce(wait_ms, 0) / 1000 AS at_s,
                coalesce(prompt_tokens, asked_prompt_tokens),
                coalesce(if(outcome = 'ok', nullif(output_tokens, 0), NULL), asked_output_tokens), kind, visitor
                FROM {Scope((run.run_id,)).requests} WHERE kind IS DISTINCT FROM '{REFUSED_SOCKET}' ORDER BY at_s"""
        )
        protocol = planned.plan.target.protocol
        for at_s, prompt, output, kind, visitor in iter(cursor.fetchone, None):
            guessed += prompt is None or (output is None and protocol == ServerProtocol.OPENAI)
            prompt = SYNTHETIC_PROMPT_TOKENS[protocol] if prompt is None else prompt
            yield (
                "a row",
                TraceRow(at_s, prompt, output or SYNTHETIC_OUTPUT_TOKENS, kind=kind or "replay", visitor=visitor),
            )
    if guessed:
        planned.notes.append(f"{guessed:,} replayed requests had no token counts, and were given the default sizes.")
