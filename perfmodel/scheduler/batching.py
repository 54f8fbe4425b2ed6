"""Continuous batching, as vLLM and llama.cpp both do it.

Each step gives every decoding request its next tokens, and fills what is left of the token budget with prompts. Steps
in which nothing arrives, ends or is read differ only by their growing contexts, so their time is summed at once. The
decoders all gain tokens at one pace, so one counter stands for their progress, and a heap says whose reply ends next.
The work therefore grows with the requests, and not with their tokens.
"""

import heapq
import itertools
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence

from perfmodel.cost import Cost
from perfmodel.scheduler.base import Job, JobState, Scheduler, Steps
from perfmodel.settings import Settings

_ROUNDING = 1e-6  # of a token, or of a step
_PLANNING_S = 0.002  # from the start of one step until the next has been chosen


class BatchingScheduler(Scheduler):
    plans_ahead = False  # whether it chooses a step's work while the step before it runs

    def __init__(self, settings: Settings, cost: Cost) -> None:
        super().__init__(settings, cost)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, None] = {}  # in order of admission
        self.most_steps = math.inf  # that are taken together. A live simulator sends each step's tokens
        self._reading: list[Job] = []
        self._ends: list[tuple[float, int, Job]] = []  # the decoders, by the progress at which each is done
        self._order = itertools.count()
        self._progress = self._context_tokens = 0.0
        self._decoders = self._prompt_tokens = 0
        self._written_tokens = 0.0  # of the running requests' replies
        self._ended: list[Job] = []
        self._kv_tokens = settings.kv_tokens or math.inf
        # The work under way
        self._chunks: list[tuple[Job, int]] = []
        self._start_s = self._end_s = self._last_start_s = -math.inf
        self._steps, self._first_step_s, self._growth_s = 0, 0.0, 0.0
        self._shape = 0, 0, 0, 0.0, 0.0  # the arguments of `Cost.of_step_s` for its first step

    @property
    @abstractmethod
    def held_tokens(self) -> float:
        """How much of the KV cache the running requests hold."""

    @abstractmethod
    def _allocate(self, job: Job) -> int | None:
        """Give it room. Returns how many of its tokens are cached, or None if it must wait."""

    @abstractmethod
    def _release(self, job: Job) -> None:
        """Free its room, and keep what may be cached."""

    @abstractmethod
    def _make_room(self, now_s: float) -> None:
        """Stop one or more running requests, since the KV cache cannot hold the next step."""

    def generated(self, job: Job) -> int:
        if math.isnan(job.ends_at):
            return job.generated
        return min(job.ask.output_tokens, int(job.ask.output_tokens - job.ends_at + self._progress + _ROUNDING))

    def add(self, job: Job) -> None:
        if job.ask.prompt_tokens >= min(self._kv_tokens, self.settings.context_tokens or math.inf):
            job.state, job.ended_s = JobState.REFUSED, job.sent_s
        else:
            self.waiting.append(job)

    def remove(self, job: Job) -> None:
        if job in self.running:
            self._stop(job, max(0, self._steps - 1) * self.settings.tokens_per_step)
        elif job in self.waiting:
            self.waiting.remove(job)

    def begin(self, now_s: float) -> float:
        settings = self.settings
        gain, has_room = settings.tokens_per_step, True
        while len(self.running) > 1 and self.held_tokens + self._decoders * gain > self._kv_tokens:
            self._make_room(now_s)
            has_room = False
        decoders = self._decoders
        tokens = decoders * (1 + settings.draft_tokens)
        prompt_tokens, depth, steps = 0, 0.0, self.most_steps if has_room else 1
        if self._reading or self.waiting:
            is_planned = self.plans_ahead and self.running and now_s == self._end_s
            known_s = self._last_start_s + _PLANNING_S if is_planned else now_s
            prompt_tokens, depth = self._fill(now_s, settings.token_budget - tokens, known_s if has_room else -math.inf)
            if prompt_tokens or (self.waiting and self.waiting[0].sent_s > known_s):
                steps = 1
        self._start_s = now_s
        if not (decoders or prompt_tokens):
            self._steps = 0
            self._end_s = now_s if self._ended or self.waiting else math.inf
            return self._end_s
        if steps > 1:
            while self._ends[0][0] != self._ends[0][2].ends_at:  # its job has stopped since this entry was made
                heapq.heappop(self._ends)
            until_an_end = math.ceil((self._ends[0][0] - self._progress) / gain - _ROUNDING)
            steps = max(1, min(steps, until_an_end, (self._kv_tokens - self.held_tokens) / (decoders * gain)))
        self._shape = tokens + prompt_tokens, prompt_tokens, decoders, self._context_tokens, depth
        self._first_step_s = self.cost.of_step_s(*self._shape)
        self._growth_s = self.cost.context_token_s * decoders * gain
        return self._take_steps(int(steps))

    def interrupt(self, now_s: float) -> float:
        if self._steps <= 1:
            return self._end_s
        # Solves n * first + growth * n * (n - 1) / 2 = elapsed, in the form that holds with no growth.
        elapsed_s, linear_s = now_s - self._start_s, self._first_step_s - self._growth_s / 2
        begun = 2 * elapsed_s / (linear_s + math.sqrt(linear_s**2 + 2 * self._growth_s * elapsed_s))
        return self._take_steps(min(self._steps, int(begun) + 1))

    def end(self) -> Sequence[Job]:
        steps, now_s = self._steps, self._end_s
        if steps:
            tokens, prompt_tokens, decoders, context_tokens, depth = self._shape
            gain = self.settings.tokens_per_step
            mean_context = context_tokens + decoders * gain * (steps - 1) / 2
            self.history.append(
                Steps(self._start_s, now_s, steps, tokens, prompt_tokens, decoders, mean_context, depth)
            )
            self._last_start_s = now_s - self._first_step_s - self._growth_s * (steps - 1)
            if steps == 1:
                self._last_start_s = self._start_s
            self._progress += steps * gain
            self._context_tokens += self._decoders * steps * gain
            self._written_tokens += self._decoders * steps * gain
            self.most_held_tokens = max(self.most_held_tokens, self.held_tokens)
        for job, tokens in self._chunks:
            job.unread_tokens -= tokens
            if not job.unread_tokens and job in self.running:
                self._begin_decoding(job, now_s)
        ends, done_at = self._ends, self._progress + _ROUNDING
        while ends and ends[0][0] <= done_at:
            ends_at, _, job = heapq.heappop(ends)
            if ends_at == job.ends_at:
                self._finish(job, JobState.SERVED, now_s)
        ended, self._ended, self._chunks, self._steps = self._ended, [], [], 0
        return ended

    def _take_steps(self, steps: int) -> float:
        self._steps = steps
        self._end_s = self._start_s + steps * (self._first_step_s + self._growth_s * (steps - 1) / 2)
        return self._end_s

    def _fill(self, now_s: float, budget: int, known_s: float) -> tuple[int, float]:
        """Prompts that are under way come first, and then those that had arrived by `known_s`."""
        prompt_tokens, depth, number = 0, 0.0, 0
        most_tokens = self.settings.long_prefill_tokens or budget
        while prompt_tokens < budget and (number < len(self._reading) or self._admit(now_s, known_s)):
            job, number = self._reading[number], number + 1
            tokens = min(job.unread_tokens, budget - prompt_tokens, most_tokens)
            self._chunks.append((job, tokens))
            prompt_tokens += tokens
            depth += tokens * (job.ask.prompt_tokens + job.generated - job.unread_tokens + tokens / 2)
        return prompt_tokens, depth

    def _admit(self, now_s: float, known_s: float) -> bool:
        if not self.waiting or len(self.running) >= self.settings.max_seqs or self.waiting[0].sent_s > known_s:
            return False
        job = self.waiting[0]
        if (cached := self._allocate(job)) is None:
            return False
        tokens = job.ask.prompt_tokens + job.generated
        if math.isnan(job.admitted_s):
            is_kept = self.settings.prefix_cache and job.ask.cached_within_tokens <= self._kv_tokens
            if job.ask.cached_tokens is not None and is_kept:
                cached = job.ask.cached_tokens
            elif self.settings.prefix_cache:
                cached = max(cached, self.settings.template_tokens)
            cached = tokens if job.ask.is_under_way else cached
            job.admitted_s, job.cached_tokens = now_s, min(cached, tokens - 1)
        job.unread_tokens = max(1, tokens - cached)
        self.running[self.waiting.popleft()] = None
        self._reading.append(job)
        self._prompt_tokens += job.ask.prompt_tokens
        self._written_tokens += job.generated
        self.most_running = max(self.most_running, len(self.running))
        return True

    def _begin_decoding(self, job: Job, now_s: float) -> None:
        self._reading.remove(job)
        if job.generated:
            job.longest_pause_s = max(job.longest_pause_s, now_s - job.paused_s)
        else:
            job.first_s = now_s
        job.generated += 1
        job.ends_at = self._progress + job.ask.output_tokens - job.generated
        heapq.heappush(self._ends, (job.ends_at, next(self._order), job))
        self._decoders += 1
        self._context_tokens += job.ask.prompt_tokens + job.generated
        self._written_tokens += 1

    def _stop(self, job: Job, uncounted_tokens: float = 0) -> None:
        """`uncounted_tokens` are a decoder's gain from steps that are over, and are being taken together."""
        del self.running[job]
        self._prompt_tokens -= job.ask.prompt_tokens
        if math.isnan(job.ends_at):
            self._reading.remove(job)
            self._written_tokens -= job.generated
        else:
            written = job.ask.output_tokens - job.ends_at + self._progress
            self._decoders -= 1
            self._context_tokens -= job.ask.prompt_tokens + written
            self._written_tokens -= written
            job.generated = min(job.ask.output_tokens, int(written + uncounted_tokens + _ROUNDING))
            job.ends_at = math.nan
        self._release(job)

    def _finish(self, job: Job, state: JobState, now_s: float) -> None:
        self._stop(job)
        job.state, job.ended_s = state, now_s
        self._ended.append(job)
