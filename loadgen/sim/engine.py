"""A simulated GB10's engine: the performance model's vLLM, taken a step at a time, with the counters that vLLM keeps.

Its costs are set to one copy's published output by requests in flight, which is 36, 82, 109 and 150 tokens a second at
1, 4, 8 and 16. It reads long prompts at 5,245 tokens a second, the median of 38 published GB10 runs.
"""

import math
from collections import Counter

from perfmodel.cost import Cost
from perfmodel.scheduler.base import Job
from perfmodel.scheduler.vllm import VllmScheduler
from perfmodel.settings import Settings
from perfmodel.work import Ask, prefix_of
from telemetry.units import CHARS_PER_TOKEN

BLOCK_TOKENS = 64
# Speculative decoding drafts this many tokens a step. Each is accepted with this chance, if those before it were.
_DRAFT_TOKENS = 4
_ACCEPT_CHANCE = 0.65
GB10_COST = Cost(
    step_s=0.05, experts_s=0.06, prompt_token_s=129e-6, decoder_s=0.0105, context_token_s=2e-8, depth_token_s=2e-9
)


def gb10_settings(max_sequences: int = 12, kv_tokens: int = 760_000) -> Settings:
    return Settings(
        max_seqs=max_sequences,
        kv_tokens=kv_tokens,
        block_tokens=BLOCK_TOKENS,
        draft_tokens=_DRAFT_TOKENS,
        tokens_per_step=sum(_ACCEPT_CHANCE**accepted for accepted in range(_DRAFT_TOKENS + 1)),
    )


def count_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARS_PER_TOKEN)


def ask_of(prompt: str, output_tokens: int) -> Ask:
    size = BLOCK_TOKENS * CHARS_PER_TOKEN
    blocks = [prompt[start : start + size] for start in range(0, len(prompt), size)] or [" "]
    prefix = prefix_of((hash(block), count_tokens(block)) for block in blocks)
    return Ask(max(1, count_tokens(prompt)), max(1, output_tokens), prefix)


class Engine:
    """It never sleeps. Its caller waits out each step."""

    def __init__(self, max_sequences: int = 12, kv_tokens: int = 760_000) -> None:
        self.kv_tokens = kv_tokens
        self.counters = Counter[str]()
        self.scheduler = VllmScheduler(gb10_settings(max_sequences, kv_tokens), GB10_COST)
        self.scheduler.most_steps = 1
        self._now_s = 0.0
        self._counted: dict[Job, int] = {}  # each running request's tokens, as of the last step

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def add(self, ask: Ask) -> Job:
        job = Job(ask, self._now_s, prefix=ask.prefix)
        self.scheduler.add(job)
        return job

    def remove(self, job: Job) -> None:
        self.scheduler.remove(job)
        self._counted.pop(job, None)

    def step(self) -> tuple[float, dict[Job, int]]:
        """How long the step takes, and how many tokens each running request then has."""
        scheduler, began_s = self.scheduler, self._now_s
        self._now_s = scheduler.begin(began_s)
        running = list(scheduler.running)
        scheduler.end()
        scheduler.history.clear()
        generated = {job: scheduler.generated(job) for job in running}
        for job, tokens in generated.items():
            self._count(job, tokens)
        self.counters["preemptions"] = scheduler.preemptions
        return self._now_s - began_s, generated

    def _count(self, job: Job, tokens: int) -> None:
        if job not in self._counted:
            self.counters.update(prompt_tokens=job.ask.prompt_tokens, cached_tokens=job.cached_tokens)
        had = self._counted.get(job, 0)
        self._counted[job] = tokens
        self.counters["output_tokens"] += tokens - had
        if tokens and not had:
            self.counters["first_tokens"] += 1
        elif tokens > had:
            self.counters.update(drafts=1, draft_tokens=_DRAFT_TOKENS, accepted=tokens - had - 1)
