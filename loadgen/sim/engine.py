"""One vLLM-like engine: continuous batching, speculative decoding and a prefix cache. Pure: it never sleeps.

The constants are fitted to one GB10 copy's published output by requests in flight: 36, 82, 109 and 150
tokens a second at 1, 4, 8 and 16 short prompts, and 81, 113 and 87 at 4, 8 and 16 long ones.
"""

import itertools
import math
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from random import Random

CHARS_PER_TOKEN = 4
BLOCK_TOKENS = 64
DRAFT_TOKENS, ACCEPT_CHANCE = 4, 0.65
PREFILL_TOKENS_PER_S, PREFILL_TOKENS_PER_STEP = 16_000, 8192
_TOKENS_PER_STEP = sum(ACCEPT_CHANCE**n for n in range(DRAFT_TOKENS + 1))
# The fit: a token's time is a fixed part, plus a part that grows more slowly than the batch does.
_FIXED_S, _PER_SEQUENCE_S, _BATCH_EXPONENT = 0.017, 0.0107, 0.766
# Past this much context, attention outgrows the memory's bandwidth, and over the next so much the time doubles.
_CROWDED_FROM_TOKENS, _DOUBLING_TOKENS = 36_000, 52_000


def count_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARS_PER_TOKEN)


def decode_step_s(sequences: int, context_tokens: int) -> float:
    per_token_s = _FIXED_S + _PER_SEQUENCE_S * math.pow(sequences, _BATCH_EXPONENT)
    crowding = 1 + min(1.0, max(0, context_tokens - _CROWDED_FROM_TOKENS) / _DOUBLING_TOKENS)
    return per_token_s * crowding * _TOKENS_PER_STEP


@dataclass(eq=False)
class Sequence:
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]
    cached_tokens: int | None = None
    to_prefill: int = 0
    generated: int = 0
    began_s: dict[str, float] = field(default_factory=dict)  # its queue, prefill and decode, in that order

    @classmethod
    def of(cls, prompt: str, output_tokens: int) -> "Sequence":
        size, blocks = BLOCK_TOKENS * CHARS_PER_TOKEN, [0]
        for start in range(0, len(prompt) - size, size):
            blocks.append(hash((blocks[-1], prompt[start : start + size])))
        return cls(count_tokens(prompt), output_tokens, blocks[1:])

    @property
    def held_tokens(self) -> int:
        return self.prompt_tokens + self.generated


@dataclass
class Engine:
    max_sequences: int = 12
    kv_tokens: int = 760_000
    random: Random = field(default_factory=lambda: Random(0))
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)
    counters: Counter[str] = field(default_factory=Counter)
    _cache: OrderedDict[int, None] = field(default_factory=OrderedDict)

    @property
    def held_tokens(self) -> int:
        return sum(sequence.held_tokens for sequence in self.running)

    def remove(self, sequence: Sequence) -> None:
        for place in (self.waiting, self.running):
            if sequence in place:
                place.remove(sequence)

    def count_finished(self, sequence: Sequence, now_s: float) -> None:
        if sequence.generated == sequence.output_tokens:
            self.counters["finished"] += 1
            edges_s = itertools.pairwise([*sequence.began_s.values(), now_s])
            for phase, (from_s, to_s) in zip(sequence.began_s, edges_s, strict=True):
                self.counters[f"{phase}_us"] += round((to_s - from_s) * 1e6)

    def step(self) -> tuple[float, list[Sequence]]:
        """How long the step takes, and the sequences that it gives tokens to."""
        while len(self.running) > 1 and self.held_tokens > self.kv_tokens:
            self.waiting.appendleft(self.running.pop())
            self.counters["preemptions"] += 1
        self._admit()
        decoding = [sequence for sequence in self.running if not sequence.to_prefill]
        advanced, budget = list(decoding), PREFILL_TOKENS_PER_STEP
        for sequence in decoding:
            accepted = next((n for n in range(DRAFT_TOKENS) if self.random.random() > ACCEPT_CHANCE), DRAFT_TOKENS)
            self.counters.update(drafts=1, draft_tokens=DRAFT_TOKENS, accepted=accepted)
            self._generate(sequence, 1 + accepted)
        for sequence in self.running:
            if done := min(budget, sequence.to_prefill):
                budget -= done
                sequence.to_prefill -= done
                if not sequence.to_prefill:
                    self._remember(sequence)
                    self._generate(sequence, 1)
                    advanced.append(sequence)
        step_s = decode_step_s(len(decoding), sum(sequence.held_tokens for sequence in decoding))
        self.running = [sequence for sequence in self.running if sequence.generated < sequence.output_tokens]
        return step_s + (PREFILL_TOKENS_PER_STEP - budget) / PREFILL_TOKENS_PER_S, advanced

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            if self.running and self.held_tokens + sequence.held_tokens > self.kv_tokens:
                return
            hits = next(
                (n for n, block in enumerate(sequence.blocks) if block not in self._cache), len(sequence.blocks)
            )
            sequence.to_prefill = max(1, sequence.held_tokens - hits * BLOCK_TOKENS)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = hits * BLOCK_TOKENS
                self.counters.update(prompt_tokens=sequence.prompt_tokens, cached_tokens=sequence.cached_tokens)
            self.running.append(self.waiting.popleft())

    def _generate(self, sequence: Sequence, tokens: int) -> None:
        tokens = min(tokens, sequence.output_tokens - sequence.generated)
        self.counters.update(output_tokens=tokens, first_tokens=not sequence.generated)
        sequence.generated += tokens

    def _remember(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix outlasts what follows it
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * BLOCK_TOKENS > self.kv_tokens:
            self._cache.popitem(last=False)
