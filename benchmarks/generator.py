"""Our accuracy and cost with one worker and storage on, in turns with wrk: `python generator.py [ROUNDS]`.

It needs cc and wrk. Each figure is the median of the rounds, since a shared machine's speed drifts.
"""

import json
import statistics
import sys

from rig import check, measure, tidegauge, wrk

RATE, HIGHEST_RATE, SECONDS = 250, 600, 20  # each request has 100 tokens
WITH_TOOLS = json.dumps({"tools": [{"type": "function", "function": {"name": "note"}}]})

rounds = []
for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5):
    rounds.append(
        (
            measure(tidegauge(), RATE, SECONDS),
            measure(wrk(), RATE, SECONDS),
            measure(tidegauge(), HIGHEST_RATE, SECONDS),
            measure(tidegauge("--extra-body", WITH_TOOLS), RATE, SECONDS, modes=["TOOLS"]),
        )
    )
    print("tidegauge: {}\nwrk: {}\nat the highest rate: {}\nwith tools: {}".format(*rounds[-1]), flush=True)


def median(figure) -> float:
    return statistics.median(figure(*each) for each in rounds)


results = [
    check("rate sent", median(lambda ours, *_: ours.sent_per_s), "requests/s", at_least=0.99 * RATE),
    check("TTFT error, p99", median(lambda ours, *_: abs(ours.error_p99_ms)), "ms", at_most=0.5),
    check(
        "CPU per token",
        median(lambda ours, wrk, *_: ours.cpu_us_per_token / wrk.cpu_us_per_token),
        "times wrk's",
        at_most=1.5,
    ),
    check(
        "CPU per token of a tool call",
        median(lambda _, wrk, highest, tools: tools.cpu_us_per_token / wrk.cpu_us_per_token),
        "times wrk's",
        at_most=1.5,
    ),
    check("launch to first request", median(lambda ours, *_: ours.launch_s), "s", at_most=1.8),
    check("memory", median(lambda ours, *_: ours.memory_mib), "MiB", at_most=222),
    check(
        "generator-limited",
        median(lambda ours, _, highest, tools: ours.limited or highest.limited or tools.limited),
        "",
        at_most=0,
    ),
]
sys.exit(not all(results))
