"""Runs for `predict` to fit on."""

from random import Random

from loadgen.sim.engine import GB10_COST
from perfmodel.figures import records_of
from perfmodel.replay import replay
from perfmodel.settings import Settings
from perfmodel.work import Ask, Session, Workload, prefix_of
from support.rows import T0
from telemetry.records import Run, RunSource, RunStatus
from telemetry.wire.prefixes import prefix_hashes

COST = GB10_COST._replace(request_s=0.02).scaled(1, 0.3)


def conversations(sessions, turns, length_s, prompt_tokens=250):
    random = Random(0)
    for number, at_s in enumerate(sorted(random.uniform(0, length_s) for _ in range(sessions))):
        texts, asks = [(0, 200)], []
        for turn in range(turns):
            texts.append((10 * (number + 1) + turn, 20 + int(prompt_tokens * random.lognormvariate(0, 1))))
            tokens, pause_s = sum(own for _, own in texts), random.uniform(1, 9) if turn else 0
            asks.append(Ask(tokens, random.randrange(20, 250), prefix_of(texts), pause_s=pause_s, kind="chat"))
        yield Session(at_s, asks, f"v{number}")


def plant_modelled(
    db, name, sessions=100, turns=2, length_s=200, facts=None, change=None, prompt_tokens=250, **settings
):
    """A recording of a server that is just as the model has it. `change` may alter each request."""
    replayed = replay(Workload(conversations(sessions, turns, length_s, prompt_tokens)), Settings(**settings), COST)
    requests = records_of(replayed, 3600)
    for number, (request, job) in enumerate(zip(requests, replayed.jobs, strict=True)):
        request.request_id, request.backend, request.model = f"r{number}", f"gb10-{job.replica}", "big"
        request.sent_at += T0
        text = "".join(f"{key % 997:3} " * tokens for key, tokens in job.prefix)
        request.prefix_hashes = prefix_hashes(text.encode(), "salt")
        change and change(request)
    ended_s = max(request.sent_at + request.latency_ms / 1000 for request in requests)
    run = Run(name, RunSource.RECORD, T0, RunStatus.FINISHED, name, started_at=T0, ended_at=ended_s, server=facts)
    run.target = "http://proxy:8000"
    db.insert("runs", name, [run])
    db.insert("requests", name, requests)
