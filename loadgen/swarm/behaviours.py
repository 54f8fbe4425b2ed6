"""The built-in users. Each task is one session: a request, a conversation, an agent's job or a visit."""

import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random
from time import monotonic
from typing import Any, ClassVar

import msgspec
from locust import task
from locust.user.task import DefaultTaskSet

from loadgen import scenario
from loadgen.swarm.users import Answer, FpgaUser, OpenAIUser, RecordedUser
from loadgen.traffic import prose, typist
from loadgen.traffic.arrivals import deal
from loadgen.traffic.lengths import Distribution, Varying, draw, draw_count
from telemetry.records import Outcome, ServerProtocol, Task
from telemetry.units import CHARS_PER_TOKEN, to_ms
from telemetry.wire.api import Message
from telemetry.wire.tool_calls import offered_schemas, prepare

_CONTEXT_SHARE = 0.95  # a conversation ends before it fills more of the model's context than this
_MOST_SCHEMA_SHARE = 1 / 8  # a prompt with more of tool schemas than this is not used for calibration
_RECONNECT_CHECK_S = 0.5
_UNUSED_RANDOM = Random(0)
_MOST_SKIPPED_SESSIONS = 60  # a user of a mix starts somewhere within this many sessions of its order


def _chat_options(traffic: scenario.Traffic) -> dict[str, Any]:
    """The arguments of `chat` that are the same for all of this traffic."""
    return {"kind": traffic.stored_kind, "api": traffic.api, "stream": not traffic.no_stream}


class SizedUser(OpenAIUser):
    abstract = True
    keeps_replies = False

    def ask_sized(self, text: str, pieces: int, prompt_tokens: int, output_tokens: int, **options: Any) -> None:
        """Ask for exactly `output_tokens`, and learn from the server's count of the prompt."""
        answer = self.chat(
            text.lstrip(), asked_prompt_tokens=prompt_tokens, max_tokens=output_tokens, ignore_eos=True, **options
        )
        if tokens := answer.counted_prompt_tokens:
            self.calibration.observe(pieces, tokens, "usage")


class SyntheticUser(SizedUser):
    traffic: ClassVar[scenario.Synthetic]
    asks_once = True

    @task
    def ask(self) -> None:
        self.new_session()
        traffic, options = self.traffic, _chat_options(self.traffic)
        output_tokens = self._count(traffic.output_tokens)
        if traffic.prompts:
            prompt = f"[{self.worker_run.salt}] {self.random.choice(traffic.prompts)}"
            self.chat(prompt, max_tokens=output_tokens, ignore_eos=True, **options)
            return
        prompt_tokens = self._count(traffic.prompt_tokens or scenario.SYNTHETIC_PROMPT_TOKENS[ServerProtocol.OPENAI])
        pieces = self.calibration.prompt_pieces(prompt_tokens)
        instruction = prose.TASKS[traffic.text]
        filler_pieces = max(1, pieces - prose.count_pieces(instruction, traffic.text))
        filler = prose.prose(self.session_id, filler_pieces, traffic.text)
        self.ask_sized(filler + instruction, pieces, prompt_tokens, output_tokens, **options)

    def _count(self, size: Varying) -> int:
        """Seeding `self.random` is slow, and a fixed size does not need it."""
        return draw_count(size, self.random if isinstance(size, Distribution) else _UNUSED_RANDOM)


class ChatUser(OpenAIUser):
    traffic: ClassVar[scenario.Chat]

    @task
    def converse(self) -> None:
        self.new_session()
        traffic, random = self.traffic, self.random
        turns = draw_count(traffic.turns, random)
        cancelled_turn = random.randrange(turns) if random.random() < traffic.cancel_share else None
        messages = _system_prompt(self, traffic.system_tokens)
        history_tokens = traffic.system_tokens
        for turn in range(turns):
            tokens = draw_count(traffic.prompt_tokens or scenario.TURN_TOKENS, random)
            limit = draw_count(traffic.output_tokens, random)
            usable_tokens = _CONTEXT_SHARE * (self.about_model.context_tokens or math.inf)
            if turn > 0 and history_tokens + tokens + limit > usable_tokens:
                return  # as a chat page would start afresh
            said = random.choice(traffic.prompts) if traffic.prompts else self.text(tokens) + prose.TASKS[traffic.text]
            messages.append({"role": "user", "content": said})
            cancel_after = math.inf
            if turn == cancelled_turn:
                cancel_after = max(1, limit * random.uniform(*scenario.CANCEL_BETWEEN_SHARES))
            answer = self.chat(messages, max_tokens=limit, cancel_after_tokens=cancel_after, **_chat_options(traffic))
            if turn == 0 and not traffic.prompts:
                _calibrate(self, messages, answer)
            if answer.record.outcome not in (Outcome.OK, Outcome.CANCELLED):
                return
            messages.append(answer.as_turn)
            history_tokens = (answer.record.prompt_tokens or history_tokens + tokens) + limit
            self.think(draw(traffic.think_s, random))


class AgentUser(OpenAIUser):
    traffic: ClassVar[scenario.Agent]

    @task
    def work(self) -> None:
        self.new_session()
        traffic = self.traffic
        job = self.random.choice(traffic.tasks)
        context = self.text(draw(traffic.prompt_tokens, self.random))
        messages = _system_prompt(self, traffic.system_tokens)
        messages.append({"role": "user", "content": f"Background:\n{context}\n\nTask: {job.prompt}"})
        began_s = self.arrives_s or monotonic()
        record = Task(self.session_id, traffic.stored_kind, self.worker_run.unix_s(began_s), False, 0, 0, 0, 0, 0)
        record.expected_tool = job.expect
        try:
            self._loop(messages, record)
        finally:
            record.total_ms = to_ms(monotonic() - began_s)
            if record.turns:
                self.worker_run.batch.tasks.append(record)

    def _loop(self, messages: list[Message], record: Task) -> None:
        traffic, offers = self.traffic, [tool.offer() for tool in self.traffic.tools]
        while record.turns < traffic.max_turns:
            limit = draw_count(traffic.output_tokens, self.random)
            answer = self.chat(messages, max_tokens=limit, tools=offers, **_chat_options(traffic))
            record.turns += 1
            record.model_ms += (answer.record.wait_ms or 0) + (answer.record.latency_ms or 0)
            if record.turns == 1:
                _calibrate(self, messages, answer, offers)
            if not answer.ok:
                return
            if record.turns == 1 and record.expected_tool:
                record.picked_expected = record.expected_tool in [call.name for call in answer.tool_calls[:1]]
            if not answer.tool_calls:
                record.completed = bool(answer.text.strip())  # or it was cut off while still reasoning
                return
            tool_s = self._run_tools(answer, messages)
            record.tool_ms += self._timed_wait_ms(tool_s)
            if self.random.random() < traffic.human_share:
                record.human_ms += self._timed_wait_ms(draw(traffic.human_s, self.random))

    def _run_tools(self, answer: Answer, messages: list[Message]) -> float:
        """Add the calls and their results to the conversation. Parallel calls take as long as the slowest."""
        offered = {tool.name: tool for tool in self.traffic.tools}
        calls, results, slowest_s = [], [], 0.0
        for number, (call, audit) in enumerate(zip(answer.tool_calls, answer.audited_calls, strict=True)):
            problem = audit.problem
            result = f"Error: {problem}"
            if problem is None:
                slowest_s = max(slowest_s, draw(offered[call.name].time_s, self.random))
                result = self.text(draw(offered[call.name].result_tokens, self.random))
            # Servers refuse a history whose arguments are not JSON.
            arguments = call.arguments if call.arguments and not problem else "{}"
            function = {"name": call.name, "arguments": arguments}
            calls.append({"id": call.id or f"call_{number}", "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": calls[-1]["id"], "content": result})
        messages += [{"role": "assistant", "content": answer.text, "tool_calls": calls}, *results]
        return slowest_s

    def _timed_wait_ms(self, seconds: float) -> float:
        began_s = monotonic()
        self.think(seconds)
        return to_ms(monotonic() - began_s)


def _system_prompt(user: OpenAIUser, tokens: float) -> list[Message]:
    """The same for every user of this traffic, and different in every run."""
    if not tokens:
        return []
    filler = user.text(tokens, shared_as=f"system/{type(user).__name__}")
    return [{"role": "system", "content": f"You are a helpful assistant. Notes: {filler}"}]


def _calibrate(user: OpenAIUser, messages: list[Message], answer: Answer, offers: Sequence[object] = ()) -> None:
    """Learn from an opening prompt, which is nearly all our prose. Tool schemas can only be guessed at."""
    pieces = sum(prose.count_pieces(message["content"], user.text_kind) for message in messages)
    schema_tokens = len(msgspec.json.encode(offers)) // CHARS_PER_TOKEN
    if (tokens := answer.counted_prompt_tokens) and schema_tokens < _MOST_SCHEMA_SHARE * pieces:
        user.calibration.observe(pieces, tokens - schema_tokens, "usage")


class RequesterUser(FpgaUser):
    traffic: ClassVar[scenario.Synthetic]

    @task
    def ask(self) -> None:
        self.new_session()
        self.await_reconnect()
        size = self.traffic.prompt_tokens or scenario.SYNTHETIC_PROMPT_TOKENS[ServerProtocol.FPGA]
        prompt = _typed(self, self.traffic.prompts, draw_count(size, self.random))
        self.enter(prompt, kind=self.traffic.stored_kind)


class VisitorUser(FpgaUser):
    traffic: ClassVar[scenario.Chat]

    @task
    def visit(self) -> None:
        self.new_session()
        self.visitor = self.session_id
        traffic, roll = self.traffic, self.random.random()
        self.connect()
        if roll < traffic.enthusiast_share:
            self._visit_as_enthusiast()
        elif roll < traffic.enthusiast_share + traffic.lurker_share:
            self._stay_connected(draw(traffic.lurk_s, self.random))
        else:
            self._stay_connected(draw(traffic.think_s, self.random) / 2)
            for _ in range(draw_count(traffic.turns, self.random)):
                self._type_and_enter()
                self._stay_connected(draw(traffic.think_s, self.random))
        self.leave()

    def _visit_as_enthusiast(self) -> None:
        began_s, sent = monotonic(), 0
        while sent < scenario.ENTHUSIAST_REQUESTS:
            sent += self._type_and_enter()
            self._stay_connected(began_s + scenario.ENTHUSIAST_S * sent / scenario.ENTHUSIAST_REQUESTS - monotonic())

    def _type_and_enter(self) -> int:
        """Type a prompt and press Enter. Returns how many requests that took."""
        chars = draw_count(self.traffic.prompt_tokens or scenario.TYPED_CHARS, self.random)
        prompt = _typed(self, self.traffic.prompts, chars)
        frames = list(typist.keystrokes(prompt, self.traffic.key_gap_s, self.random))
        for wait_s, typed in frames:
            self.think(wait_s)
            self.keystroke(typed)
        self.think(typist.enter_gap_s(self.traffic.key_gap_s, self.random))
        was_blit = self.enter(prompt) is None
        return len(frames) if was_blit else len(frames) + 1

    def _stay_connected(self, seconds: float) -> None:
        until_s = monotonic() + seconds
        while (left_s := until_s - monotonic()) > 0:
            self.think(min(left_s, _RECONNECT_CHECK_S))
            self.connect()


def _typed(user: FpgaUser, prompts: list[str], chars: int) -> str:
    return user.random.choice(prompts).strip() if prompts else prose.phrase(user.worker_run.new_id("t"), chars)


class MixUser(RecordedUser):
    """A closed-load user who takes each kind of a mix in turn, so that any number of users send the same mix."""

    abstract = True
    kinds: ClassVar[list[type[RecordedUser]]]
    _members: Sequence[RecordedUser] = ()
    _turns: Iterator[int]

    def on_start(self) -> None:
        self._members = [kind(self.environment) for kind in self.kinds]
        for number, member in enumerate(self._members):
            member.take_place(f"{self.place}k{number}")
            member.leader, member.visitor = self, self.visitor
        # Each user starts at a different point of the order, or all would begin with the same kind.
        order = deal([kind.weight for kind in self.kinds])
        self._turns = itertools.islice(order, self.random.randrange(_MOST_SKIPPED_SESSIONS), None)

    @task
    def take_session(self) -> None:
        member = self._members[next(self._turns)]
        DefaultTaskSet(member).execute_task(member.tasks[0])

    def leave(self) -> None:
        for member in self._members:
            member.leave()


_USERS: dict[tuple[type, ServerProtocol], type[RecordedUser]] = {
    (scenario.Synthetic, ServerProtocol.OPENAI): SyntheticUser,
    (scenario.Synthetic, ServerProtocol.FPGA): RequesterUser,
    (scenario.Chat, ServerProtocol.OPENAI): ChatUser,
    (scenario.Chat, ServerProtocol.FPGA): VisitorUser,
    (scenario.Agent, ServerProtocol.OPENAI): AgentUser,
}


def user_class(traffic: scenario.Traffic, protocol: ServerProtocol, number: int) -> type[RecordedUser]:
    if isinstance(traffic, scenario.Agent):
        prepare(offered_schemas([tool.offer() for tool in traffic.tools]))
    base = _USERS[type(traffic), protocol]
    return type(
        f"{base.__name__}{number or ''}",
        (base,),
        {"traffic": traffic, "weight": traffic.weight, "model": traffic.model, "text_kind": traffic.text},
    )


def mix_class(kinds: list[type[RecordedUser]]) -> type[RecordedUser]:
    return kinds[0] if len(kinds) == 1 else type(MixUser.__name__, (MixUser,), {"kinds": kinds})
