"""Requests to two replicas with a few slots each and a queue."""

import heapq
from random import Random

from support.rows import request

A, B = "a:8000", "b:8000"
START_S, END_S = 400, 520


def served(change=lambda job, random: None, extra=(), seconds=900):
    """One request a second, to two replicas in turn. `change` may alter each that is sent during the fault."""
    random, free_s, rows = Random(5), {A: [0.0] * 3, B: [0.0] * 3}, []
    arrivals = [(random.uniform(0, seconds), f"v{random.randrange(30)}") for _ in range(seconds)]
    for n, (at_s, visitor) in enumerate(sorted([*arrivals, *extra])):
        prompt = round(1000 * random.lognormvariate(0, 0.3))
        job = {"at_s": at_s, "replica": (A, B)[n % 2], "prompt": prompt, "cached": prompt * 8 // 10, "slower": 1}
        job |= {"output": round(60 * random.lognormvariate(0, 0.5)), "status": 200, "held_until_s": 0}
        if START_S <= at_s < END_S:
            job |= change(job, random) or {}
        fields = {"visitor": visitor, "http_status": job["status"], "asked_prompt_tokens": job["prompt"]}
        if job["status"] != 200:
            backend = job["replica"] if job["status"] == 500 else None
            rows.append(request(at_s, job.get("after_ms", 3), "http_error", backend=backend, **fields))
            continue
        slower = job["slower"] * random.lognormvariate(0, 0.1)
        began_s = max(at_s, job["held_until_s"], heapq.heappop(free_s[job["replica"]]))
        ttft_ms, tpot_ms = (began_s - at_s) * 1000 + slower * (30 + job["prompt"] - job["cached"]), 15 * slower
        latency_ms = ttft_ms + tpot_ms * job["output"]
        heapq.heappush(free_s[job["replica"]], at_s + latency_ms / 1000)
        fields |= {"prompt_tokens": job["prompt"], "cached_tokens": job["cached"], "output_tokens": job["output"]}
        times = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "max_gap_ms": 2 * tpot_ms}
        rows.append(request(at_s, latency_ms, backend=job["replica"], **times, **fields))
    return rows
