"""Our accuracy and cost at 250 requests/s (25,000 tokens/s), one worker, storage on. Needs cc and wrk."""

import sys

from rig import check, measure, tidegauge, wrk

RATE, SECONDS = 250, 20

ours, floor = measure(tidegauge(), RATE, SECONDS), measure(wrk(), RATE, SECONDS)
print(f"tidegauge: {ours}\nwrk: {floor}")
results = [
    check("rate sent", ours.sent_per_s, "requests/s", at_least=0.99 * RATE),
    check("TTFT error, p99", abs(ours.error_p99_ms), "ms", at_most=0.5),
    check("CPU per token", ours.cpu_us_per_token, "us", at_most=2 * floor.cpu_us_per_token),
    check("launch to first request", ours.launch_s, "s", at_most=2),
    check("memory", ours.memory_mib, "MiB", at_most=300),
]
sys.exit(not all(results) or ours.limited)
