"""The one Locust user that runs a grid, and acts for all the users of each cell."""

import contextlib
from time import monotonic

from gevent.pool import Group
from locust import task
from locust.exception import StopUser

from loadgen.swarm.users import Answer, OpenAIUser
from loadgen.traffic.prose import prose
from telemetry.grid import CONTEXT, MEASURED, WARMUP, GridPlan, Trial
from telemetry.records import Flaw, Request
from telemetry.wire.api import Message

_SHORT_WARMUPS = 4  # several, so that a proxy shows each of its replicas
_SHORT_WARMUP_PIECES = 20
_WARMUP_OUTPUT_TOKENS = 16
_TRIES_PER_REPLICA = 2  # to get a context into its cache, since the proxy chooses where each try goes
_MOST_FAILED_IN_A_ROW = 3  # trials: the server is then taken to be gone
_TOO_LONG_STATUSES = (400, 413)
_LEAD_S = 0.25


def _was_too_long(record: Request) -> bool:
    return record.http_status in _TOO_LONG_STATUSES or record.flaw is Flaw.PROMPT_CUT


class _Member(OpenAIUser):
    abstract = True
    keeps_replies = False
    lead_s = _LEAD_S  # it builds its request and connects ahead, so that all of a cell's are sent together


class GridUser(OpenAIUser):
    keeps_replies = False

    @task
    def measure(self) -> None:
        grid = self.worker_run.plan.grid
        assert grid
        self._grid: GridPlan = grid
        self._replicas: set[str | None] = set()
        self._refused_depths: set[int] = set()
        self._warm_up()
        failed = 0
        for trial in grid.trials():
            if trial.depth not in self._refused_depths:
                is_served = self._run(trial) or trial.depth in self._refused_depths
                failed = 0 if is_served else failed + 1
            if failed == _MOST_FAILED_IN_A_ROW:
                break
        raise StopUser

    def _warm_up(self) -> None:
        """It also shows which replicas a proxy uses, and how the server counts our prose."""
        calibration = self.worker_run.target.calibration
        short = [_SHORT_WARMUP_PIECES] * _SHORT_WARMUPS
        for pieces in (*short, calibration.prompt_pieces(self._grid.prompt_tokens)):
            text = prose(self.worker_run.new_id("t"), pieces).lstrip()
            answer = self.chat(text, kind=WARMUP, max_tokens=min(_WARMUP_OUTPUT_TOKENS, self._grid.output_tokens))
            if tokens := answer.counted_prompt_tokens:
                calibration.observe(pieces, tokens, "usage")
            if answer.record.backend is not None:
                self._replicas.add(answer.record.backend)

    def _run(self, trial: Trial) -> bool:
        """Cache each user's context, and then send all their prompts together. Returns whether any reply came."""
        contexts: list[list[Message]] = []
        for user in range(trial.users):
            contexts.append([{"role": "system", "content": self.text(trial.depth)}] if trial.depth else [])
            self.session_id = trial.session_id(user)
            if trial.depth and not self._cache_context(contexts[-1], trial):
                return False
        prompts = [[*context, self._new_prompt(trial)] for context in contexts]
        answers: list[Answer] = []
        members, at_s = Group(), monotonic() + _LEAD_S
        try:
            for user, messages in enumerate(prompts):
                members.spawn(self._ask, trial, user, messages, at_s, answers)
            members.join(raise_error=True)
        finally:
            members.kill()
        if any(_was_too_long(answer.record) for answer in answers):
            self._refused_depths.add(trial.depth)
        return any(answer.ok for answer in answers)

    def _new_prompt(self, trial: Trial) -> Message:
        calibration, tokens = self.worker_run.target.calibration, self._grid.prompt_tokens
        pieces = calibration.pieces(tokens) if trial.depth else calibration.prompt_pieces(tokens)
        return {"role": "user", "content": prose(self.worker_run.new_id("t"), pieces).lstrip()}

    def _cache_context(self, context: list[Message], trial: Trial) -> bool:
        """Send it to every replica, since a proxy may send the new prompt to any. Returns False if it was not read."""
        missing = set(self._replicas)
        for _ in range(max(1, _TRIES_PER_REPLICA * len(missing))):
            messages = [*context, {"role": "user", "content": "."}]
            record = self.chat(messages, kind=CONTEXT, max_tokens=1, asked_prompt_tokens=trial.depth).record
            if _was_too_long(record):
                self._refused_depths.add(trial.depth)
                return False
            if not record.has_read_prompt:
                return False
            missing.discard(record.backend)
            if not missing:
                break
        return True

    def _ask(self, trial: Trial, user: int, messages: list[Message], at_s: float, answers: list[Answer]) -> None:
        with contextlib.suppress(StopUser):
            member = _Member(self.environment)
            member.leader, member.visitor, member.session_id = self, self.visitor, trial.session_id(user)
            member.arrives_s = at_s
            asked = trial.depth + self._grid.prompt_tokens
            limit = self._grid.output_tokens
            answers.append(
                member.chat(messages, kind=MEASURED, max_tokens=limit, ignore_eos=True, asked_prompt_tokens=asked)
            )
