"""Where one request's time went, or each turn's of a session.

The performance model is fitted to the requests around it. Its time up to the first token, and its time after that, are
each divided into its own work, the work that was done for others meanwhile, and what the model cannot account for.
"""

import itertools
import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from perfmodel.observed import Phase, Term
from reports.analysis.diagnosis.lanes import LaneModel, grouped, is_timed
from reports.analysis.diagnosis.thresholds import FEWEST_TO_LEARN
from reports.analysis.diagnosis.traffic import Traffic, read_traffic
from telemetry.errors import BadInput, CannotMeasure
from telemetry.figures.cache_misses import misses_among
from telemetry.figures.scope import Scope
from telemetry.records import Run, ServerProtocol
from telemetry.results import CacheMiss
from telemetry.scan import Floats
from telemetry.service.requests import UNNAMED
from telemetry.service.spells import WHOLE
from telemetry.sql import quote
from telemetry.store.access import find_run
from telemetry.store.db import Db

MOST_TURNS = 2000
MOST_REQUESTS = 200_000  # that are read for the fit
_NEIGHBOURS = 2000  # the fit reads this many requests on either side
_MOST_HOLDERS = 10
_LEAST_HELD_SHARE = 0.01  # of a request's time. Another request that held it up for less is not named
_TOOL_FINISH_REASONS = ("tool_calls", "tool_use", "function_call")


class Parts(Struct):
    """In ms. They add up to the request's whole time."""

    queue: float = 0
    prefill: float = 0
    decode: float = 0
    held_by_others: float = 0
    unexplained: float = 0


class Holder(Struct):
    """Another request, whose work held this one up."""

    request_id: str
    client: str | None
    prompt_tokens: int
    ms: float  # of the time in the queue, and of that held by others


class Pause(StrEnum):
    TOOL = "tool"
    HUMAN = "human"


class Turn(Struct, kw_only=True):
    request_id: str
    client: str | None
    outcome: str
    start_s: float
    latency_ms: float
    parts_ms: Parts
    before_first_token_ms: Parts  # the share of each part that came by then
    alone_ms: float | None = None  # on an idle server, as modelled
    by_the_server: list[str] = []  # the parts that come from its own timings. The others are modelled
    held_by: list[Holder] = []
    cache_miss: CacheMiss | None = None
    pause_ms: float = 0  # since its session's last reply
    pause_for: Pause | None = None


@dataclass
class Explanation:
    run: Run
    session_id: str | None  # if a whole session was asked for
    turns: list[Turn]
    fitted_on: int  # requests

    @property
    def is_rough(self) -> bool:
        return self.fitted_on < FEWEST_TO_LEARN

    def paused_ms(self, pause: Pause) -> float:
        return sum(turn.pause_ms for turn in self.turns if turn.pause_for is pause)


def explain(db: Db, wanted: str, among: Scope | None = None) -> Explanation:
    """`wanted` is a request's id or a session's. A recorded session shares its first request's id, and is preferred."""
    run, session_id, called_a_tool = _find(db, wanted, among)
    ids = list(called_a_tool)
    scope = _around(db, Scope((run.run_id,)), ids)
    traffic = read_traffic(db, scope, 0, with_ids=True)
    asked_places = [place for place, name in enumerate(traffic.names["request"]) if name in called_a_tool]
    is_asked = np.isin(traffic.request, asked_places)
    turns: dict[str, Turn] = {}
    fitted_on = 0
    for rows in grouped(traffic.service, np.flatnonzero(~traffic.is_refused)):
        if is_asked[rows].any() and (timed := int(is_timed(traffic)[rows].sum())):
            lane = LaneModel(WHOLE, traffic.take(rows), rows, run.protocol == ServerProtocol.FPGA, False)
            for row in np.flatnonzero(is_asked[rows]).tolist():
                turn = _divided(lane, row)
                turns[turn.request_id] = turn
            fitted_on = max(fitted_on, timed)
    for row in np.flatnonzero(is_asked).tolist():
        turns.setdefault(_id(traffic, row), _undivided(traffic, row))
    ordered = [turns[request_id] for request_id in ids]
    misses = misses_among(db, scope, ids)
    for turn in ordered:
        turn.cache_miss = misses.get(turn.request_id)
    _add_pauses(ordered, called_a_tool)
    return Explanation(run, session_id, ordered, fitted_on)


def _add_pauses(turns: list[Turn], called_a_tool: dict[str, bool]) -> None:
    """A pause is time in which none of the earlier turns was open. After a tool call, it is the tool's."""
    ended_s = 0.0
    for earlier, turn in itertools.pairwise(turns):
        ended_s = max(ended_s, earlier.start_s + earlier.latency_ms / 1000)
        if turn.start_s > ended_s:
            turn.pause_ms = round(1000 * (turn.start_s - ended_s), 1)
            turn.pause_for = Pause.TOOL if called_a_tool[earlier.request_id] else Pause.HUMAN


def _find(db: Db, wanted: str, among: Scope | None) -> tuple[Run, str | None, dict[str, bool]]:
    """The latest run with this id, the session if it is one, and whether each request, in order, called a tool."""
    match = "$1 IN (request_id, session_id, client_request_id)" + (f" AND {among.runs}" if among else "")
    if not (run_id := db.value(f"SELECT arg_max(run_id, sent_at) FROM requests WHERE {match}", wanted)):
        if db.exists(f"FROM open_requests WHERE {match}", wanted):
            raise CannotMeasure(f"The request '{wanted}' has not ended. Ask again when it has.")
        raise BadInput(
            f"No request or session has the id '{wanted}'. This lists the slowest: tidegauge sql "
            "'SELECT request_id, session_id, latency_ms FROM requests ORDER BY latency_ms DESC LIMIT 10'"
        )
    has_calls = "request_id IN (SELECT request_id FROM tool_calls WHERE run_id = $2)"
    called = f"finish_reason IN {_TOOL_FINISH_REASONS} OR {has_calls}"
    rows = db.tuples(
        f"""SELECT request_id, coalesce({called}, false), session_id = $1 FROM requests
            WHERE run_id = $2 AND {match} AND latency_ms NOT NULL
            ORDER BY sent_at, request_id LIMIT {MOST_TURNS + 1}""",
        wanted,
        run_id,
    )
    if not rows:
        raise CannotMeasure(f"'{wanted}' has no time to explain. Have the proxy log $request_time.")
    if len(rows) > MOST_TURNS:
        raise BadInput(f"The session '{wanted}' has over {MOST_TURNS:,} requests. Ask for one of them by its own id.")
    is_session = len(rows) > 1 and rows[0][2]
    return find_run(db, run_id), wanted if is_session else None, {row[0]: row[1] for row in rows}


def _around(db: Db, scope: Scope, ids: list[str]) -> Scope:
    """These requests with their neighbours, back to their session's previous turn, which the cache could have held."""
    own = f"FROM {scope.requests} WHERE request_id IN ({', '.join(map(quote, ids))})"
    first_s, last_s = db.values(f"SELECT epoch(min(sent_at)), max(epoch(sent_at) + latency_ms / 1000) {own}")

    def edge_s(side: Scope, order: str) -> float | None:
        nearest = f"SELECT epoch(sent_at) FROM {side.requests} ORDER BY sent_at {order} LIMIT 1 OFFSET {_NEIGHBOURS}"
        return next((at_s for (at_s,) in db.tuples(nearest)), None)

    since_s = edge_s(scope.within(None, first_s), "DESC")
    last_turn = f"SELECT epoch(max(sent_at)) FROM {scope.within(None, first_s - 0.001).requests}"
    turn_s = db.value(f"{last_turn} WHERE session_id IN (SELECT session_id {own})")
    if since_s:
        since_s = min(since_s, (turn_s or since_s) - 0.001)
    around = scope.within(since_s, edge_s(scope.within(last_s, None), "ASC"))
    if db.value(f"SELECT count(*) FROM {around.requests}") > MOST_REQUESTS:
        raise BadInput(f"Over {MOST_REQUESTS:,} requests came during that session. Ask for one of its turns instead.")
    return around


def _id(traffic: Traffic, row: int) -> str:
    return traffic.names["request"][int(traffic.request[row])]


def _client(traffic: Traffic, row: int) -> str | None:
    return None if traffic.client[row] == UNNAMED else traffic.clients[traffic.client[row]]


def _undivided(traffic: Traffic, row: int) -> Turn:
    latency_ms = float(traffic.latency_ms[row])
    return Turn(
        request_id=_id(traffic, row),
        client=_client(traffic, row),
        outcome=traffic.names["outcome"][traffic.outcome[row]],
        start_s=float(traffic.sent_s[row]),
        latency_ms=latency_ms,
        parts_ms=Parts(unexplained=latency_ms),
        before_first_token_ms=Parts(),
    )


def _milestones_ms(lane: LaneModel, row: int) -> tuple[float, float, list[str]]:
    """When it was let in, when its first token came, and the parts that the server itself timed."""
    traffic, observed, prefill = lane.traffic, lane.observed, lane.fit.work.prefill
    queue_ms, first_ms = (1000 * float(at_s[row] - observed.sent_s[row]) for at_s in (prefill.from_s, prefill.to_s))
    is_first_seen = not math.isnan(observed.first_s[row])
    prefill_ms = float(traffic.prefill_ms[row])
    timed = ["queue"] if np.isfinite(observed.admitted_s[row]) else []
    if not math.isnan(traffic.queue_ms[row]):
        queue_ms, timed = float(traffic.queue_ms[row]), ["queue"]
    elif is_first_seen and not math.isnan(prefill_ms):  # llama.cpp times its prefill, so what came before was a wait
        queue_ms, timed = first_ms - prefill_ms, ["queue"]
    if not math.isnan(prefill_ms):
        timed.append("prefill")
        if not is_first_seen:
            first_ms = queue_ms + prefill_ms
    elif not (traffic.is_ok[row] or is_first_seen):
        first_ms = math.inf
    first_ms = min(first_ms, float(traffic.latency_ms[row]))
    return min(max(queue_ms, 0), first_ms), first_ms, timed


def _divided(lane: LaneModel, row: int) -> Turn:
    traffic, turn = lane.traffic, _undivided(lane.traffic, row)
    queue_ms, first_ms, turn.by_the_server = _milestones_ms(lane, row)
    edges_s = lane.observed.sent_s[row] + np.array([0, queue_ms, first_ms, turn.latency_ms]) / 1000
    queued, reading, writing = (_others_ms(lane, row, *span_s) for span_s in itertools.pairwise(edges_s.tolist()))
    alone_prefill_ms, alone_decode_ms = 1000 * float(lane.prefill_s[row]), 1000 * float(lane.decode_s[row])
    early, late = Parts(queue=queue_ms), Parts()  # before the first token, and after it
    read_ms = float(np.fmin(first_ms - queue_ms, traffic.prefill_ms[row]))
    early.prefill, early.held_by_others = _fitted_into(read_ms, alone_prefill_ms, float(reading.sum()))
    if "prefill" in turn.by_the_server:
        early.prefill = read_ms - early.held_by_others
    late.decode, late.held_by_others = _fitted_into(turn.latency_ms - first_ms, alone_decode_ms, float(writing.sum()))
    early.unexplained = first_ms - sum(astuple(early))
    late.unexplained = turn.latency_ms - first_ms - sum(astuple(late))
    turn.before_first_token_ms = Parts(*(round(time_ms, 1) for time_ms in astuple(early)))
    # Adding 0.0 turns a -0.0 from the rounding into 0.0.
    turn.parts_ms = Parts(*(round(a + b, 1) + 0.0 for a, b in zip(astuple(early), astuple(late), strict=True)))
    turn.alone_ms = round(alone_prefill_ms + alone_decode_ms, 1) if traffic.is_ok[row] else None
    # The time lost in each phase is shared among the other requests by the work that was done for them meanwhile.
    spans = (queued, queue_ms), (reading, early.held_by_others), (writing, late.held_by_others)
    held_ms = np.sum([others * total_ms / max(others.sum(), 1e-9) for others, total_ms in spans], axis=0)
    turn.held_by = [
        Holder(_id(traffic, n), _client(traffic, n), round(lane.prompt_tokens[n]), round(float(held_ms[n]), 1))
        for n in np.argsort(-held_ms)[:_MOST_HOLDERS].tolist()
        if held_ms[n] >= max(1, _LEAST_HELD_SHARE * turn.latency_ms)
    ]
    return turn


def _fitted_into(seen_ms: float, own_ms: float, others_ms: float) -> tuple[float, float]:
    """Its own work and the others', as far as they fit into the time that was seen."""
    own_ms = min(own_ms, seen_ms)
    return own_ms, min(others_ms, seen_ms - own_ms)


def _others_ms(lane: LaneModel, row: int, from_s: float, to_s: float) -> Floats:
    """For each request on its replica, the time that the model gives for the work done for it in that span."""
    work, costs_s, observed = lane.fit.work, lane.fit.costs_s, lane.observed

    def share_done(phase: Phase) -> Floats:
        shared_s = np.maximum(np.minimum(phase.to_s, to_s) - np.maximum(phase.from_s, from_s), 0)
        is_same_replica = observed.replica == observed.replica[row]
        share: Floats = np.where(is_same_replica, shared_s / np.maximum(phase.seen_s, 1e-4), 0)
        share[row] = 0
        return share

    token_s = costs_s[np.where(observed.is_long, Term.OTHER_LONG_PROMPT_TOKEN, Term.OTHER_PROMPT_TOKEN)]
    written = share_done(work.decode) * work.written_tokens
    # The experts' cost is not linear in the number of decoders, so each other token is charged their average.
    others = work.decode.others[row]
    experts_s = others[Term.EXPERTS] * costs_s[Term.EXPERTS] / max(others[Term.OTHER_DECODER], 1)
    step_s = costs_s[Term.OTHER_DECODER] + costs_s[Term.CONTEXT_TOKEN] * observed.context_tokens + experts_s
    others_s: Floats = share_done(work.prefill) * work.read_tokens * token_s + written * step_s
    return others_s * 1000 * math.exp(lane.levels[row])
