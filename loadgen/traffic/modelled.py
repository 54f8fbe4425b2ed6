"""A plan's traffic for the performance model: the sessions that our users would send, without their text.

The sizes and pauses are drawn as in `swarm/behaviours.py`. What a real model decides for itself must be assumed.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from random import Random

import msgspec

from loadgen import scenario
from loadgen.plan import Plan
from loadgen.traffic import prose, typist
from loadgen.traffic.arrivals import Stage, arrival_times, deal
from loadgen.traffic.lengths import draw, draw_count
from loadgen.traffic.sessions import Part, Turn
from loadgen.traffic.traces import TraceRow
from perfmodel.work import Ask, Session, Workload, prefix_of
from telemetry.records import LoadModel, ServerProtocol
from telemetry.units import CHARS_PER_TOKEN

TOOL_CALL_TOKENS = 30
ANOTHER_CALL_CHANCE = 0.4  # each tool call of a task is this many times as likely as the one before
Texts = list[tuple[int, int]]  # each one's number, and its tokens


def workload(plan: Plan, sessions: Iterator[Session], seed: int) -> Workload:
    """The sessions' own times count only if the plan follows a trace's clock."""
    duration_s, requests = plan.duration_s or math.inf, plan.requests or math.inf
    if plan.model is LoadModel.USERS:
        return Workload(sessions, _shifts_s(plan.stages), duration_s, requests)
    if plan.model is LoadModel.RATE:
        times = arrival_times(plan.stages, plan.arrivals, Random(f"{seed}/arrivals/0"))
        sessions = (msgspec.structs.replace(own, at_s=at_s) for at_s, own in zip(times, sessions, strict=False))
    return Workload(sessions, (), duration_s, requests)


def _shifts_s(stages: Sequence[Stage]) -> list[tuple[float, float]]:
    """When each closed-load user starts and stops. The last to start is the first to stop."""
    shifts: list[tuple[float, float]] = []
    began_s: list[float] = []  # of each user who is at work
    at_s = 0.0
    for stage in stages:
        duration_s = stage.duration_s or 0
        for level, is_ramp in ((stage.start, False), (stage.end, True)):
            while len(began_s) != round(level):
                is_rising = len(began_s) < round(level)
                when_s = at_s
                if is_ramp:  # the count of users changes when the level is halfway to the next whole number
                    halfway = len(began_s) + (0.5 if is_rising else -0.5)
                    when_s += (halfway - stage.start) / (stage.end - stage.start) * duration_s
                if is_rising:
                    began_s.append(when_s)
                else:
                    shifts.append((began_s.pop(), when_s))
        at_s += duration_s
    return sorted(shifts + [(from_s, math.inf) for from_s in began_s])


def scenario_sessions(plan: Plan, seed: int, reply_chars: int) -> Iterator[Session]:
    """`reply_chars` is for the FPGA server, which chooses its replies' length itself."""
    mix, random = plan.scenario.mix, Random(seed)
    numbers = itertools.count(len(mix))  # the first are the system prompts'
    for index in deal([traffic.weight for traffic in mix]):
        traffic = mix[index]
        is_fpga = plan.target.protocol is ServerProtocol.FPGA
        if is_fpga and isinstance(traffic, scenario.Chat):
            asks = _visit(traffic, reply_chars, random)
        elif is_fpga:
            asks = [Ask(1, reply_chars, kind=traffic.stored_kind)]
        else:
            asks = list(_asks(traffic, index, lambda: next(numbers), random))
            for ask in asks:
                ask.kind, ask.is_streamed = traffic.kinds(ServerProtocol.OPENAI)[0], not traffic.no_stream
        yield Session(0, asks)


def _asks(traffic: scenario.Traffic, system: int, new_text: Callable[[], int], random: Random) -> Iterator[Ask]:
    if isinstance(traffic, scenario.Chat):
        return _conversation(traffic, system, new_text, random)
    if isinstance(traffic, scenario.Agent):
        return _task(traffic, system, new_text, random)
    assert isinstance(traffic, scenario.Synthetic)
    usual = traffic.prompt_tokens or scenario.SYNTHETIC_PROMPT_TOKENS[ServerProtocol.OPENAI]
    tokens = _tokens_of(random.choice(traffic.prompts)) if traffic.prompts else draw_count(usual, random)
    return iter([Ask(tokens, draw_count(traffic.output_tokens, random))])


def _tokens_of(text: str) -> int:
    return max(1, len(text) // CHARS_PER_TOKEN)


def _turn(texts: Texts, output_tokens: int, reply_text: int, pause_s: float) -> Ask:
    """Its reply is added to `texts`, for the next turn."""
    ask = Ask(sum(tokens for _, tokens in texts), output_tokens, prefix_of(texts), reply_text, pause_s)
    texts.append((reply_text, output_tokens))
    return ask


def _conversation(traffic: scenario.Chat, system: int, new_text: Callable[[], int], random: Random) -> Iterator[Ask]:
    turns = draw_count(traffic.turns, random)
    texts, pause_s = [(system, round(traffic.system_tokens))], 0.0
    cancelled_turn = random.randrange(turns) if random.random() < traffic.cancel_share else None
    for turn in range(turns):
        said = draw_count(traffic.prompt_tokens or scenario.TURN_TOKENS, random)
        texts.append((new_text(), _tokens_of(random.choice(traffic.prompts)) if traffic.prompts else said))
        share = random.uniform(*scenario.CANCEL_BETWEEN_SHARES) if turn == cancelled_turn else 1
        ask = _turn(texts, max(1, round(share * draw_count(traffic.output_tokens, random))), new_text(), pause_s)
        ask.is_abandoned = turn == cancelled_turn
        pause_s = draw(traffic.think_s, random)
        yield ask
    yield Ask(0, 0, pause_s=pause_s)  # an ask of no tokens is only a pause


def _task(traffic: scenario.Agent, system: int, new_text: Callable[[], int], random: Random) -> Iterator[Ask]:
    tools = len(msgspec.json.encode([tool.offer() for tool in traffic.tools])) // CHARS_PER_TOKEN
    own = draw_count(traffic.prompt_tokens, random) + _tokens_of(random.choice(traffic.tasks).prompt)
    texts, pause_s = [(system, round(traffic.system_tokens) + tools), (new_text(), own)], 0.0
    for calls in range(traffic.max_turns):
        limit = draw_count(traffic.output_tokens, random)
        is_a_call = random.random() < ANOTHER_CALL_CHANCE**calls
        yield _turn(texts, min(limit, TOOL_CALL_TOKENS) if is_a_call else limit, new_text(), pause_s)
        if not is_a_call:
            return
        tool = random.choice(traffic.tools)
        texts.append((new_text(), draw_count(tool.result_tokens, random)))
        pause_s = draw(tool.time_s, random)
        if random.random() < traffic.human_share:
            pause_s += draw(traffic.human_s, random)


def _visit(traffic: scenario.Chat, reply_chars: int, random: Random) -> list[Ask]:
    def typed(pause_s: float) -> list[Ask]:
        chars = draw_count(traffic.prompt_tokens or scenario.TYPED_CHARS, random)
        text = random.choice(traffic.prompts).strip() if traffic.prompts else prose.phrase(str(random.random()), chars)
        waits_s = [wait_s for wait_s, _ in typist.keystrokes(text, traffic.key_gap_s, random)]
        keys = [Ask(1, reply_chars, pause_s=wait_s, kind="speculation", is_keystroke=True) for wait_s in waits_s]
        gap_s = typist.enter_gap_s(traffic.key_gap_s, random)
        return [
            *keys,
            Ask(1, reply_chars, pause_s=gap_s, kind="enter", is_blit_if_answered=True),
            Ask(0, 0, pause_s=pause_s),
        ]

    roll, asks = random.random(), list[Ask]()
    if roll < traffic.enthusiast_share:
        while len(asks) < scenario.ENTHUSIAST_REQUESTS:
            own = typed(0)
            asks += own
            due_s = scenario.ENTHUSIAST_S * len(own) / scenario.ENTHUSIAST_REQUESTS
            own[-1].pause_s = max(0, due_s - sum(ask.pause_s for ask in own))
        return asks
    if roll < traffic.enthusiast_share + traffic.lurker_share:
        return [Ask(0, 0, pause_s=max(draw(traffic.lurk_s, random), typist.PAGE_DEBOUNCE_S))]
    asks.append(Ask(0, 0, pause_s=draw(traffic.think_s, random) / 2))
    for _ in range(draw_count(traffic.turns, random)):
        asks += typed(draw(traffic.think_s, random))
    return asks


class TraceSessions:
    """A trace's rows as sessions. Requests that the fitted model would not serve are left as pauses."""

    def __init__(self, plan: Plan, is_served: Callable[[Turn], bool], reply_chars: int) -> None:
        assert plan.trace
        self._span, self._is_served, self._reply_chars = plan.trace, is_served, reply_chars
        self._is_fpga, self._may_stream = plan.target.protocol is ServerProtocol.FPGA, plan.target.stream
        self._numbers = itertools.count(1 << 40)  # past those of a trace's own texts
        self._sessions: list[Session] = []
        self._copies = 1
        self.left_out = 0

    def add(self, row: TraceRow) -> None:
        self._sessions.append(Session(row.at_s / self._span.speed, self._asks(row), row.visitor, row.copy))
        self._copies = max(self._copies, row.copy + 1)

    @property
    def has_requests(self) -> bool:
        return any(ask.output_tokens for session in self._sessions for ask in session.asks)

    def __iter__(self) -> Iterator[Session]:
        yield from self._sessions
        if not self._span.loop:
            return
        for passes in itertools.count(1):
            later_s = passes * self._span.duration_s / self._span.speed
            for session in self._sessions:
                copy = session.copy + passes * self._copies
                yield Session(session.at_s + later_s, session.asks, session.visitor, copy)

    def _asks(self, row: TraceRow) -> list[Ask]:
        if self._is_fpga:
            return [Ask(1, self._reply_chars, kind=row.kind, is_keystroke=row.kind == "speculation")]
        if row.session:
            return list(map(self._ask, row.session))
        if row.turns:
            texts, asks = Texts(), []
            for said, output_tokens in row.turns:
                texts.append((next(self._numbers), _tokens_of(said)))
                asks.append(_turn(texts, output_tokens, next(self._numbers), 0))
            return asks
        tokens = max(1, row.prompt_tokens)
        starts = range(0, tokens, row.block_tokens) if row.block_ids else ()
        texts = [
            (block, min(row.block_tokens, tokens - start)) for block, start in zip(row.block_ids, starts, strict=False)
        ]
        if texts and (rest := tokens - sum(own for _, own in texts)):
            texts.append((next(self._numbers), rest))
        return [Ask(tokens, row.output_tokens, prefix_of(texts), kind=row.kind, is_streamed=self._may_stream)]

    def _ask(self, turn: Turn) -> Ask:
        pause_s = turn.pause_s / self._span.speed
        subagents = [list(map(self._ask, own)) for own in turn.subagents]
        if not self._is_served(turn):
            self.left_out += 1
            return Ask(0, 0, pause_s=pause_s, subagents=subagents, awaits=turn.awaits)
        return Ask(
            prompt_tokens=max(1, turn.prompt_tokens),
            output_tokens=turn.cancel_after_tokens or turn.output_tokens,
            prefix=prefix_of((_text_of(part), part.tokens) for part in turn.parts),
            reply_text=_text_of(Part(turn.number, 0, True)),
            pause_s=pause_s,
            kind=turn.kind,
            is_streamed=turn.stream and self._may_stream,
            is_abandoned=bool(turn.cancel_after_tokens),
            patience_s=turn.cancel_after_s,
            subagents=subagents,
            awaits=turn.awaits,
        )


def _text_of(part: Part) -> int:
    """A turn's own text and its reply share the turn's number, but the model needs a different one for each."""
    return 2 * part.text + (1 if part.is_reply else 0)
