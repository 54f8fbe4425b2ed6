"""llama-server's scheduler: a request holds a slot to its end, and the rest wait.

Busy slots share nothing. A prompt finds only what an idle slot last held, or what was moved from one to the cache in
RAM, and it takes that with it. There is no preemption: when the KV cache is full, every running request fails.
"""

from perfmodel.cost import Cost
from perfmodel.scheduler.base import Job, JobState
from perfmodel.scheduler.batching import BatchingScheduler
from perfmodel.settings import Settings
from perfmodel.work import Prefix, next_key

_SIMILAR_SHARE = 0.1  # of the new prompt: a slot that has more of it is preferred to the oldest
_KEPT_SHARE = 0.5  # a slot that would keep less of what it holds is first saved to RAM
_RAM_TOKENS = 65_536  # the default 8 GiB, at an 8B model's 128 KiB a token
_MOST_SAVED = 64  # prompts, so that searching them stays quick


def _common_tokens(a: Prefix, b: Prefix) -> int:
    common = 0
    for (key, tokens), (other_key, other_tokens) in zip(a, b, strict=False):
        if key != other_key:
            break
        common += min(tokens, other_tokens)
    return common


def _length(prefix: Prefix) -> int:
    return sum(tokens for _, tokens in prefix)


class LlamaCppScheduler(BatchingScheduler):
    def __init__(self, settings: Settings, cost: Cost) -> None:
        super().__init__(settings, cost)
        self._idle: list[Prefix] = [()] * settings.max_seqs  # what each idle slot holds, the oldest first
        self._saved: list[Prefix] = []
        self._saved_tokens = 0

    @property
    def held_tokens(self) -> float:
        return self._prompt_tokens + self._written_tokens

    def _allocate(self, job: Job) -> int:
        in_slots = [_common_tokens(job.prefix, held) for held in self._idle]
        is_similar = max(in_slots) > _SIMILAR_SHARE * job.ask.prompt_tokens
        slot = in_slots.index(max(in_slots)) if is_similar else 0
        held, cached = self._idle.pop(slot), in_slots[slot]
        if not is_similar or cached < _KEPT_SHARE * _length(held):
            cached = max(cached, self._restore(job.prefix, cached))
            self._save(held)
        return cached if self.settings.prefix_cache else 0

    def _restore(self, prefix: Prefix, to_beat: int) -> int:
        key = prefix[0][0]
        found = [(_common_tokens(prefix, held), n) for n, held in enumerate(self._saved) if held[0][0] == key]
        cached, number = max(found, default=(0, 0))
        if cached > to_beat:
            self._saved_tokens -= _length(self._saved.pop(number))
        return cached

    def _save(self, held: Prefix) -> None:
        if held:
            self._saved.append(held)
            self._saved_tokens += _length(held)
        while len(self._saved) > _MOST_SAVED or (self._saved_tokens > _RAM_TOKENS and len(self._saved) > 1):
            self._saved_tokens -= _length(self._saved.pop(0))

    def _release(self, job: Job) -> None:
        text = job.ask.reply_text
        self._idle.append(job.prefix if text is None else [*job.prefix, (next_key(job.prefix, text), job.generated)])

    def _make_room(self, now_s: float) -> None:
        for job in list(self.running):
            self._finish(job, JobState.FAILED, now_s)
