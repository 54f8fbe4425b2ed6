"""vLLM's V1 scheduler: first come first served, with one KV pool that is also the prefix cache.

A prompt is let in only if all of it fits. Replies are not reserved, so the pool may run out, and then the request that
was let in last goes back to the head of the queue. What no running request holds is evicted least recently used first.
"""

import math
from collections import OrderedDict

from perfmodel.cost import Cost
from perfmodel.scheduler.base import Job
from perfmodel.scheduler.batching import BatchingScheduler
from perfmodel.settings import Settings
from perfmodel.work import next_key


class VllmScheduler(BatchingScheduler):
    plans_ahead = True  # its "async scheduling", which is on by default

    def __init__(self, settings: Settings, cost: Cost) -> None:
        super().__init__(settings, cost)
        self._pinned: dict[int, list[int]] = {}  # by key: its tokens, and how many running requests hold them
        self._free: OrderedDict[int, int] = OrderedDict()  # by key: its tokens. The oldest come first
        self._pinned_tokens = self._free_tokens = 0
        # With no known size nothing is evicted, so these tell how large the pool would have had to be.
        self._freed_tokens = 0
        self._freed_at: dict[int, int] = {}

    @property
    def held_tokens(self) -> float:
        return self._pinned_tokens + self._written_tokens

    def _allocate(self, job: Job) -> int | None:
        pinned, free = self._pinned, self._free
        if self.settings.kv_tokens:
            shared = sum(min(tokens, pinned[key][0]) for key, tokens in job.prefix if key in pinned)
            wanted = job.ask.prompt_tokens + job.generated - shared
            if self.running and self.held_tokens + wanted + self._decoders > self._kv_tokens:
                return None
            self._evict()
        elif self.settings.prefix_cache:
            self._note_reuse(job)
        cached, is_unbroken = 0, True
        for key, tokens in job.prefix:
            if entry := pinned.get(key):
                had = entry[0]
                entry[0], entry[1] = max(had, tokens), entry[1] + 1
                self._pinned_tokens += entry[0] - had
            else:
                had = free.pop(key, 0)
                self._free_tokens -= had
                self._pinned_tokens += tokens
                pinned[key] = [tokens, 1]
                if had > tokens:  # the rest of that text stays cached, though this prompt parts from it
                    free[key] = had
                    self._free_tokens += had
            if is_unbroken:
                cached += min(had, tokens)
                is_unbroken = had >= tokens
        if job.generated:
            written = free.pop(self._reply_key(job), 0)
            self._free_tokens -= written
            cached += written if is_unbroken else 0
        if not self.settings.prefix_cache:
            return 0
        cached = min(cached, job.ask.prompt_tokens + job.generated - 1)
        return cached - cached % self.settings.block_tokens

    def _release(self, job: Job) -> None:
        if job.generated:
            self._keep(self._reply_key(job), job.generated)
        for key, _ in reversed(job.prefix):  # so that a prefix outlasts what follows it
            entry = self._pinned[key]
            entry[1] -= 1
            if not entry[1]:
                self._pinned_tokens -= self._pinned.pop(key)[0]
                self._keep(key, entry[0])

    def _make_room(self, now_s: float) -> None:
        job = next(reversed(self.running))
        if not math.isnan(job.ends_at):  # it was decoding, so its client sees a pause from now
            job.paused_s = now_s
        self._stop(job)
        self.waiting.appendleft(job)
        self.preemptions += 1

    def _reply_key(self, job: Job) -> int:
        return next_key(job.prefix, -1 if job.ask.reply_text is None else job.ask.reply_text)

    def _keep(self, key: int, tokens: int) -> None:
        had = self._free.pop(key, 0)
        self._free[key] = max(had, tokens)
        self._free_tokens += max(0, tokens - had)
        if not self.settings.kv_tokens:
            self._freed_at[key], self._freed_tokens = self._freed_tokens, self._freed_tokens + tokens

    def _note_reuse(self, job: Job) -> None:
        if freed_at := [self._freed_at[key] for key, _ in job.prefix if key in self._free]:
            job.cached_within_tokens = self.held_tokens + min(self._free_tokens, self._freed_tokens - min(freed_at))
            self.most_held_tokens = max(self.most_held_tokens, job.cached_within_tokens)

    def _evict(self) -> None:
        """Drops the oldest cached text, as much as the running requests have written over since the last call."""
        while (excess := int(self.held_tokens + self._free_tokens - self._kv_tokens)) > 0 and self._free:
            key, tokens = next(iter(self._free.items()))
            self._free_tokens -= min(excess, tokens)
            if tokens > excess:
                self._free[key] = tokens - excess
            else:
                del self._free[key]
