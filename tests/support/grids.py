"""Planting a grid whose speeds are known."""

from random import Random

import msgspec

from support.rows import T0, plant, request
from telemetry.grid import CONTEXT, MEASURED, GridPlan

PLAN = GridPlan(depths=[0, 4096], users=[1, 2], prompt_tokens=1000, output_tokens=101, repeats=3)


def plant_grid(db, run_id="run", plan=PLAN, caches=True, says=True, noise=0.0, tpot_ms=20, change=lambda trial: {}):
    """The server reads 2,000 tokens a second, one prompt after another, and each user then gets 50 a second."""
    rows, at_s, random = [], 0.0, Random(run_id)
    for trial in plan.trials():
        for user in range(trial.users) if trial.depth else ():
            load_ms, own = trial.depth / 2, {"session_id": trial.session_id(user), "prompt_tokens": trial.depth}
            rows.append(request(at_s, load_ms, kind=CONTEXT, ttft_ms=load_ms, **own))
            at_s += load_ms / 1000
        cached, slower = trial.depth * caches, random.lognormvariate(0, noise)
        for user in range(trial.users):
            ttft_ms = (user + 1) * (trial.depth + plan.prompt_tokens - cached) / 2 * slower
            fields = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms * slower, "output_tokens": plan.output_tokens}
            fields |= {"prompt_tokens": trial.depth + plan.prompt_tokens, "cached_tokens": cached if says else None}
            fields |= {"kind": MEASURED, "session_id": trial.session_id(user)} | change(trial)
            rows.append(request(at_s, ttft_ms + tpot_ms * slower * (plan.output_tokens - 1), **fields))
        at_s += 20
    run = {"source": "grid", "settings": {"grid": msgspec.to_builtins(plan)}, "ended_at": T0 + at_s}
    return plant(db, run_id, run, requests=rows)
