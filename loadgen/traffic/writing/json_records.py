"""JSON as a tool returns it: a few records with the same keys and different values."""

import json
from collections.abc import Callable
from random import Random

from loadgen.traffic.writing.words import ACTIONS, PEOPLE, QUALITIES, THINGS, pick, topic

_Value = Callable[[Random], object]
_KINDS: dict[str, _Value] = {  # by the ending of a key
    "": lambda random: pick(random, THINGS),
    "_id": lambda random: random.randrange(10_000),
    "_name": lambda random: f"{pick(random, QUALITIES)} {pick(random, THINGS)}".title(),
    "_status": lambda random: pick(random, QUALITIES[:8]),
    "_count": lambda random: int(random.expovariate(0.05)),
    "_note": lambda random: f"The {pick(random, PEOPLE)} will {pick(random, ACTIONS)} the {pick(random, THINGS)}.",
    "_enabled": lambda random: random.choice((True, False, None)),
    "_price": lambda random: round(random.lognormvariate(3, 1), 2),
    "_tags": lambda random: topic(random, random.randrange(4)),
    "_date": lambda random: f"{random.randint(2019, 2026)}-{random.randint(1, 12):02}-{random.randint(1, 28):02}",
    "_owner": lambda random: {"role": pick(random, PEOPLE), "level": random.randint(1, 9)},
}


def write(random: Random) -> str:
    endings = [(thing, pick(random, list(_KINDS))) for thing in topic(random, random.randint(3, 7))]
    records = [{key + ending: _KINDS[ending](random) for key, ending in endings} for _ in range(random.randint(1, 4))]
    return "\n" + json.dumps({f"{pick(random, THINGS)}s": records}, indent=random.choice((None, 2)))
