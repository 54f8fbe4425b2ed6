"""A server that batches as vLLM does: each step reads a piece of the prompts, and adds a token to each reply."""

from collections import deque
from dataclasses import dataclass
from random import Random

from support.rows import request

STEP_S, PROMPT_TOKENS_PER_S, TOKEN_BUDGET = 0.03, 1500, 2048


@dataclass
class Job:
    sent_s: float
    client: str
    prompt: int
    output: int
    cached: int = 0
    read: int = 0
    written: int = 0
    first_s: float | None = None
    last_s: float | None = None
    longest_gap_s: float = 0

    @property
    def unread(self):
        return self.prompt - self.cached - self.read

    def write(self, now_s):
        self.longest_gap_s = max(self.longest_gap_s, now_s - (self.last_s or now_s))
        self.written, self.first_s, self.last_s = self.written + 1, self.first_s or now_s, now_s


def chat(seed, every_s, length_s, prompt=600, cached_share=0):
    random, at_s, jobs = Random(seed), 0, []
    while (at_s := at_s + random.expovariate(1 / every_s)) < length_s:
        tokens = round(prompt * random.lognormvariate(0, 0.5))
        client, output = f"u{random.randrange(6)}", max(5, round(120 * random.lognormvariate(0, 0.6)))
        jobs.append(Job(at_s, client, tokens, output, round(tokens * cached_share)))
    return jobs


def batched(jobs, slower=lambda at_s: 1, backend=None):
    coming, running, now_s = deque(sorted(jobs, key=lambda job: job.sent_s)), [], 0
    while coming or running:
        now_s = now_s if running else max(now_s, coming[0].sent_s)
        while coming and coming[0].sent_s <= now_s:
            running.append(coming.popleft())
        decoders, left = sum(not job.unread for job in running), TOKEN_BUDGET
        for job in running:
            piece = min(left, job.unread)
            job.read, left = job.read + piece, left - piece
        now_s += (STEP_S * (1 + 0.08 * decoders) + (TOKEN_BUDGET - left) / PROMPT_TOKENS_PER_S) * slower(now_s)
        for job in (job for job in running if not job.unread):
            job.write(now_s)
        running = [job for job in running if job.written < job.output]
    return [_record(job, backend) for job in jobs]


def _record(job, backend):
    times = {"ttft_ms": 1000 * (job.first_s - job.sent_s), "max_gap_ms": 1000 * job.longest_gap_s}
    sizes = {"prompt_tokens": job.prompt, "cached_tokens": job.cached, "output_tokens": job.output}
    return request(job.sent_s, 1000 * (job.last_s - job.sent_s), visitor=job.client, backend=backend, **times, **sizes)


def as_logged(rows):
    """As a proxy's log has them, in front of a server that sends its headers at once."""
    for row in rows:
        row.header_ms, row.request_bytes, row.body_bytes = 4, 200 + 4 * row.prompt_tokens, 300 + 220 * row.output_tokens
        row.ttft_ms = row.max_gap_ms = row.prompt_tokens = row.cached_tokens = row.output_tokens = None
    return rows
