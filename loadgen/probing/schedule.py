"""The order of a check's questions, and how they are fitted into its time.

Each part has a share of the time that is left, and ends sooner if it has asked enough. Every replica is asked each part
at once, one question at a time. Long contexts come last, so that a slow one can only cost its own part.
"""

import asyncio
import itertools
import statistics
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from time import monotonic

from loadgen.probing.asker import Asked, Asker, within
from loadgen.probing.fingerprint import fingerprint
from loadgen.probing.questions import Question, Questions
from telemetry.errors import BadInput, CannotMeasure
from telemetry.records import FAILURES, Outcome, Skill
from telemetry.results import Fingerprint

# A depth is the length of a long context, in tokens.
USUAL_DEPTH = 8192
LEAST_DEPTH = 512
_SHARE_OF_TIME_LEFT = {Skill.CASE: 0.4, Skill.ECHO: 0.12, Skill.TOOL: 0.03, Skill.BLOCK_EDGE: 0.06}
_LOADED_SHARE = 0.22  # of the time that is left, for the part under load, if long contexts are to follow
_ENOUGH_SESSIONS = {Skill.ECHO: 600, Skill.TOOL: 200, Skill.BLOCK_EDGE: 100, Skill.FACT: 50}
_ENOUGH_LOADED_SESSIONS = 2000
_EXTRA_LOADED_ECHOES = 4  # in each cycle through the kinds of session
_MOST_PREFILL_SHARE = 0.45  # of a part's time, for its long prompts
_USUAL_BLOCK_TOKENS = 256  # where the server does not say. It is a multiple of the common sizes
_PAST_THE_EDGE_TOKENS = (5, 0, 8, 1, -1, 10, 4, 2, 7, 3, 9, 6)  # where prompts end, past the edge of a cache block
_USABLE_CONTEXT_SHARE = 0.9  # our count of a prompt's tokens is only an estimate
_REPLY_ROOM_TOKENS = 128
_FAILURE_PAUSE_S = 0.2
_LONGEST_BEFORE_A_CANCEL_S = 2.0
_MOST_CHUNKS_BEFORE_A_CANCEL = 12
_REFUSED_STATUSES = range(400, 429)  # a 429 says only that the server is busy

Session = Callable[[Asker, bool], Awaitable[None]]


@dataclass
class Schedule:
    """`alone` asks each replica, or the target if none is known. `under_load` asks the replicas and the target."""

    alone: Sequence[Asker]
    under_load: Sequence[Asker]
    questions: Questions
    random: Random
    users: int
    duration_s: float
    cases: Sequence[Question]
    depths: list[int] | None  # None: as deep as the time allows
    tell: Callable[[str], None]
    fingerprints: list[Fingerprint] = field(default_factory=list)
    asked_depths: list[int] = field(default_factory=list)
    tools_refusal: str | None = None
    _prefill_tokens_per_s: list[float] = field(default_factory=list)
    _edge_offsets_tokens: Iterator[int] = field(default_factory=lambda: itertools.cycle(_PAST_THE_EDGE_TOKENS))
    _end_s: float = 0

    async def run(self) -> None:
        self._end_s = monotonic() + self.duration_s
        await within(self.duration_s, asyncio.ensure_future(self._run()))

    async def _run(self) -> None:
        await asyncio.gather(*map(self._make_sure_it_answers, self.alone))
        self.fingerprints = list(await asyncio.gather(*map(fingerprint, self.alone)))
        self.tell("Asking short questions, one at a time.")
        if self.cases:
            until_s = self._until_s(_SHARE_OF_TIME_LEFT[Skill.CASE])
            await asyncio.gather(*(self._ask_cases(asker, until_s) for asker in self.alone))
        for skill, session in self._short_sessions().items():
            await self._alone(session, _ENOUGH_SESSIONS[skill], self._until_s(_SHARE_OF_TIME_LEFT[skill]))
        self.asked_depths = depths = self._fitted_depths()
        self.tell(f"Asking {self.users} at a time, with cancellations.")
        await self._under_load(depths, self._until_s(_LOADED_SHARE if depths else 1))
        for number, depth in enumerate(depths):
            self.tell(f"Asking for facts in {depth:,} tokens of context.")
            until_s = self._until_s(depth / sum(depths[number:]))
            await self._alone(self._facts(depth, until_s), _ENOUGH_SESSIONS[Skill.FACT], until_s)

    def _until_s(self, share: float) -> float:
        return monotonic() + share * (self._end_s - monotonic())

    async def _ask(self, asker: Asker, question: Question, is_loaded: bool) -> Asked:
        asked = await asker.ask(question, is_loaded)
        if asked.request.outcome in FAILURES and asked.probe.is_right is None:
            await asyncio.sleep(_FAILURE_PAUSE_S)
        return asked

    async def _make_sure_it_answers(self, asker: Asker) -> None:
        """It also loads a model that was idle, and shows whether the model thinks first."""
        record = (await asker.ask(self.questions.echo())).request
        who = asker.replica or "The server"
        if record.http_status in (401, 403):
            raise BadInput(f"{who} refused us (HTTP {record.http_status}). {asker.target.key_advice()}")
        if record.http_status in _REFUSED_STATUSES:
            raise CannotMeasure(
                f"{who} refused the first question (HTTP {record.http_status}: {record.error}). "
                "Check --model and --api, or change the request with --extra-body."
            )

    def _short_sessions(self) -> dict[Skill, Session]:
        sessions: dict[Skill, Session] = {
            Skill.ECHO: self._echo,
            Skill.TOOL: self._tool,
            Skill.BLOCK_EDGE: self._block_edge,
        }
        if self.tools_refusal or not self.alone[0].target.api.supports_tools:
            del sessions[Skill.TOOL]
        return sessions

    async def _alone(self, session: Session, enough: int, until_s: float) -> None:
        async def on(asker: Asker) -> None:
            for _ in range(enough):
                await session(asker, False)
                if monotonic() >= until_s:
                    return

        await asyncio.gather(*map(on, self.alone))

    async def _ask_cases(self, asker: Asker, until_s: float) -> None:
        """Each is asked once, since at temperature 0 asking again tells nothing new."""
        for case in self.cases:
            if monotonic() < until_s:
                await self._ask(asker, case, False)

    async def _echo(self, asker: Asker, is_loaded: bool) -> None:
        await self._ask(asker, self.questions.echo(), is_loaded)

    async def _tool(self, asker: Asker, is_loaded: bool) -> None:
        if not self.tools_refusal:
            record = (await self._ask(asker, self.questions.tool(), is_loaded)).request
            if record.outcome is Outcome.HTTP_ERROR and not is_loaded and "tool" in (record.error or "").lower():
                self.tools_refusal = record.error

    async def _block_edge(self, asker: Asker, is_loaded: bool) -> None:
        """The first asking only measures the prompt. It is then padded to end near a block's edge, cold and warm."""
        echo = self.questions.echo()
        said = asker.target.facts.get("cache.block_size", "")
        block_tokens = int(said) if said.isdecimal() and 0 < int(said) <= USUAL_DEPTH else _USUAL_BLOCK_TOKENS
        measured = await self._ask(asker, self.questions.padded(echo, 0).as_twin, is_loaded)
        padding_tokens = (next(self._edge_offsets_tokens) - (measured.request.prompt_tokens or 0)) % block_tokens
        question = self.questions.padded(echo, padding_tokens)
        record = (await self._ask(asker, question, is_loaded)).request
        if record.ttft_ms and record.prompt_tokens and not is_loaded:
            uncached_tokens = record.prompt_tokens - (record.cached_tokens or 0)
            self._prefill_tokens_per_s.append(1000 * uncached_tokens / record.ttft_ms)
        await self._ask(asker, question.again, is_loaded)

    def _facts(self, depth: int, until_s: float) -> Session:
        async def session(asker: Asker, is_loaded: bool) -> None:
            for question in self.questions.facts(depth, asker.target.calibration):
                asked = await self._ask(asker, question, is_loaded)
                if monotonic() >= until_s or (asked.probe.is_right is None and not question.is_warm):
                    return

        return session

    def _is_affordable(self, tokens: float, seconds: float) -> bool:
        """Whether so many prompt tokens can be read in a part of that length. With no speed measured, they can."""
        if not self._prefill_tokens_per_s:
            return True
        return tokens <= statistics.median(self._prefill_tokens_per_s) * _MOST_PREFILL_SHARE * seconds

    def _fitted_depths(self) -> list[int]:
        """The depths that were asked for, cut to fit the smallest context. By default, the deepest that time allows."""
        contexts = [tokens for asker in self.alone if (tokens := asker.target.context_tokens)]
        room = int(_USABLE_CONTEXT_SHARE * min(contexts)) - _REPLY_ROOM_TOKENS if contexts else None
        if room is not None and room <= 0:
            return []
        if self.depths is not None:
            return sorted({min(depth, room or depth) for depth in self.depths if depth})
        depth = USUAL_DEPTH
        left_s = (1 - _LOADED_SHARE) * (self._end_s - monotonic())
        while depth > LEAST_DEPTH and (depth > (room or depth) or not self._is_affordable(depth, left_s)):
            depth //= 2
        return [depth] if room is None or depth <= room else []

    async def _under_load(self, depths: Sequence[int], until_s: float) -> None:
        left_s, short = until_s - monotonic(), self._short_sessions()
        long = [self._facts(depth, until_s) for depth in depths if self._is_affordable(depth * self.users, left_s)]
        echoes = [self._echo] * _EXTRA_LOADED_ECHOES
        sessions = itertools.islice(itertools.cycle([*echoes, *short.values(), *long]), _ENOUGH_LOADED_SESSIONS)
        cases = iter(self.cases)

        async def user(asker: Asker) -> None:
            for session in sessions:
                if case := next(cases, None):
                    await self._ask(asker, case, True)
                await session(asker, True)

        askers = itertools.islice(itertools.cycle(self.under_load), self.users)
        cancelling = [asyncio.ensure_future(self._keep_cancelling(asker)) for asker in self.alone]
        try:
            await within(left_s, asyncio.gather(*map(user, askers)))
        finally:
            await within(0, asyncio.gather(*cancelling))

    async def _keep_cancelling(self, asker: Asker) -> None:
        """Break off requests at random moments, so as to catch some in the queue, in prefill and in mid-reply."""
        while True:
            chunks = self.random.randint(1, _MOST_CHUNKS_BEFORE_A_CANCEL)
            asking = asyncio.ensure_future(asker.ask(self.questions.to_cancel(), True, chunks))
            await within(self.random.uniform(0, _LONGEST_BEFORE_A_CANCEL_S), asking)
            await asyncio.sleep(_FAILURE_PAUSE_S)
