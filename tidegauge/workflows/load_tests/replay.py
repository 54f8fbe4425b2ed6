"""Getting a trace, or a stored run, ready to replay."""

import math
from pathlib import Path
from typing import IO

from loadgen.plan import TraceSpan
from loadgen.traffic.agents.calls import Agent
from loadgen.traffic.agents.files import AgentsReader, agents_files
from loadgen.traffic.arrivals import Stage
from loadgen.traffic.recorded import RecordedReader, Stored
from loadgen.traffic.sessions import PauseCap
from loadgen.traffic.spool import Spooled, spool
from loadgen.traffic.threads import DEFAULT_MAX_PAUSE_S
from loadgen.traffic.traces import Rows, read_trace
from loadgen.traffic.weka import WekaReader, is_weka
from reports.render.console import warn
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.files.times import TimeReader, parse_date_order
from telemetry.records import REFUSED_SOCKET, Cancellation, LoadModel, ServerProtocol
from telemetry.sql import UNANSWERED, quote
from telemetry.store.access import reading_run
from telemetry.units import parse_duration_s
from tidegauge.workflows.load_tests.planning import Planned

_NO_SHARING = (
    "so the replay shares none. Its cached share may be far below the original's, and its first tokens slower."
)
_LARGEST_CACHE_BLOCK_TOKENS = 256


def prepare_trace(planned: Planned, store: Path, file: IO[bytes]) -> None:
    load = planned.load
    from_s = parse_duration_s(load.trace_from or 0, "--trace-from")
    to_s = math.inf if load.trace_to is None else parse_duration_s(load.trace_to, "--trace-to")
    if to_s <= from_s:
        raise BadInput("--trace-to must be later than --trace-from. Both count from the trace's first row.")
    cap = PauseCap(math.inf if load.max_pause is None else parse_duration_s(load.max_pause, "--max-pause"))
    if not load.trace:
        rows = _stored_rows(planned, store, cap, from_s, to_s)
        spooled = spool(rows, file, f"The run '{load.from_run}'", 0, math.inf, load.copies)
    elif found := agents_files(Path(load.trace)):
        spooled = _spool_agents(planned, found, file, cap, from_s, to_s)
    elif is_weka(Path(load.trace)):
        spooled = _spool_weka(planned, Path(load.trace), file, cap, from_s, to_s)
    else:
        spooled = _spool_file(planned, Path(load.trace), file, from_s, to_s)
    planned.plan.trace = TraceSpan(spooled.rows, spooled.duration_s, load.speed, load.loop, spooled.has_sessions)
    planned.extra_settings["trace_checksum"] = spooled.checksum
    if cap.cut:
        planned.notes.append(f"{cap.cut:,} pauses were cut to {cap.longest_s:g} s. See --max-pause.")


def _start_steadily(planned: Planned, why: str) -> None:
    if planned.plan.model == LoadModel.TRACE:
        speed = planned.load.speed
        planned.plan.model, planned.plan.stages = LoadModel.RATE, [Stage(speed, speed)]
        planned.notes.append(f"{why}, so {speed:g} conversations started a second. See --rate.")


def _spool_file(planned: Planned, path: Path, file: IO[bytes], from_s: float, to_s: float) -> Spooled:
    trace = read_trace(path, TimeReader(date_order=parse_date_order(planned.load.date_order)))
    spooled = spool(trace.rows, file, str(path), from_s, to_s, planned.load.copies)
    if failed := spooled.without_output:
        planned.notes.append(f"{failed:,} rows of the trace have no output (they failed) and were not sent.")
    if trace.note:
        planned.notes.append(trace.note)
        warn(trace.note)
    if not trace.has_times:
        _start_steadily(planned, "ShareGPT has no times" if trace.format == "ShareGPT" else "The trace has no times")
    if not spooled.with_prefixes and planned.plan.target.protocol is ServerProtocol.OPENAI:
        planned.notes.append(f"The trace does not say which prompts shared a prefix, {_NO_SHARING}")
    return spooled


def _ready_for_agents(planned: Planned, cap: PauseCap) -> None:
    if planned.plan.target.protocol is ServerProtocol.FPGA:
        raise BadInput(
            f"{planned.load.trace} holds agents' sessions, which the FPGA server cannot take. Use an http:// target."
        )
    if planned.load.max_pause is None:
        cap.longest_s = DEFAULT_MAX_PAUSE_S


def _spool_agents(
    planned: Planned, files: dict[Agent, list[Path]], file: IO[bytes], cap: PauseCap, from_s: float, to_s: float
) -> Spooled:
    _ready_for_agents(planned, cap)
    reader, uncut = AgentsReader(files, from_s, to_s), PauseCap(math.inf)
    # On the trace's own clock, sessions must stay in step with each other.
    rows = reader.rows(cap, uncut) if planned.plan.model == LoadModel.TRACE else reader.rows(uncut, cap)
    if reader.uncounted:
        planned.notes.append(f"{reader.uncounted:,} replies in the files have no token counts, and were not sent.")
    if unread := reader.unread.count:
        planned.notes.append(f"{unread:,} lines of the files could not be read, and were left out.")
        warn(f"{unread:,} lines could not be read, and are left out. The first is {reader.unread.first}.")
    planned.notes.append(
        "Agents' files do not say which prompts shared a prefix. Each turn is taken to extend the last."
    )
    return spool(rows, file, str(planned.load.trace), 0, math.inf, planned.load.copies)


def _spool_weka(planned: Planned, path: Path, file: IO[bytes], cap: PauseCap, from_s: float, to_s: float) -> Spooled:
    _ready_for_agents(planned, cap)
    spooled = spool(WekaReader(cap, from_s, to_s).rows(path), file, str(path), 0, math.inf, planned.load.copies)
    if spooled.rows > 1:
        _start_steadily(planned, "WEKA's sessions have no common clock")
    return spooled


def _stored_rows(planned: Planned, store: Path, cap: PauseCap, from_s: float, to_s: float) -> Rows:
    protocol = planned.plan.target.protocol
    with reading_run(store, planned.load.from_run) as (db, run):
        requests = Scope(run.run_ids).requests
        # The lowest bit that any count has, since servers cache in blocks of a power of two.
        counts = db.value(f"SELECT bit_or(cached_tokens) FROM {requests}") or 1
        reader = RecordedReader(cap, protocol, min(counts & -counts, _LARGEST_CACHE_BLOCK_TOKENS))
        # The FPGA's keystrokes do not wait for each other.
        has_turns = ServerProtocol.FPGA not in (protocol, run.protocol)
        was_stopped = (
            f"outcome = 'cancelled' AND NOT {UNANSWERED} AND coalesce(error = {quote(Cancellation.ON_PURPOSE)}, true)"
        )
        cursor = db.connection.execute(
            f"""SELECT * FROM (
                    SELECT coalesce({"session_id" if has_turns else "NULL"}, 'row ' || row_number() OVER ()) AS session,
                        epoch(sent_at) - coalesce(wait_ms, 0) / 1000 AS at_s, epoch(sent_at) + latency_ms / 1000,
                        coalesce(kind, 'replay'), visitor, api, model, streamed, outcome = 'ok', {was_stopped},
                        coalesce(prompt_tokens, asked_prompt_tokens), cached_tokens, output_tokens,
                        asked_output_tokens, prefix_hashes
                    FROM {requests} WHERE kind IS DISTINCT FROM '{REFUSED_SOCKET}'
                    QUALIFY at_s - min(at_s) OVER () >= $1 AND at_s - min(at_s) OVER () < $2)
                ORDER BY min(at_s) OVER (PARTITION BY session), session, at_s""",
            [from_s, to_s],
        )
        yield from reader.rows(map(Stored._make, iter(cursor.fetchone, None)))
    planned.recorded_models = reader.models if protocol is ServerProtocol.OPENAI else {}
    if reader.unsized:
        planned.notes.append(
            f"{reader.unsized:,} replayed requests had no token counts, and were given the default sizes."
        )
    if reader.unfinished and protocol is ServerProtocol.OPENAI:
        planned.notes.append(
            f"{reader.unfinished:,} requests had failed or been cancelled, and go only as far as they did."
        )
    if reader.unhashed and protocol is ServerProtocol.OPENAI:
        planned.notes.append(
            f"For {reader.unhashed:,} requests, the run does not say which shared a prefix, {_NO_SHARING}"
        )
