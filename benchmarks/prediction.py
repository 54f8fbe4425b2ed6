"""How far out `predict` is: `python prediction.py PART... [--shared FOLDER] [--model MODEL.gguf]`.

gb10       fits on llama-benchy's tables of real GB10s, and predicts their open-load tests (needs --shared)
schedules  fits on the first third of two real vLLM runs, and predicts the rest, request by request (needs --shared)
llama      fits on a llama-server with 4 slots, predicts 1, 8 and two replicas, and then runs them (needs --model)
published  the FPGA's ceiling from light simulated traffic, and a GB10's fall from 113 to 87 tokens/s
speed      a fit, and one setting, on a day of 100,000 requests
"""

import argparse
import contextlib
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from rig import TIDEGAUGE, check

import tidegauge
from loadgen.sim.engine import GB10_COST, gb10_settings
from loadgen.sim.host import simulator
from perfmodel.evidence import Episode, Reading, Span
from perfmodel.figures import ClientRecords
from perfmodel.fit import fit
from perfmodel.forecast import Question, forecast, typical_seed
from perfmodel.replay import replay
from perfmodel.settings import Settings
from perfmodel.work import Ask, Session, Workload, prefix_of
from reports.analysis.prediction.fitting import fit_runs
from telemetry.store.access import find_run, reading, writing
from tidegauge.workflows.load_tests.grid import PROFILES

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.modelled import plant_modelled
from support.servers import llama_server, nginx

# Each of our figures: its name in `vllm bench serve`, and the target for its median error
GB10_TARGETS = {
    "output_tokens_per_s": ("output_throughput", 5),
    "latency_ms_p50": ("p50_e2el_ms", 7),
    "tpot_ms_p50": ("p50_tpot_ms", 10),
    "ttft_ms_p50": ("p50_ttft_ms", 12),
    "ttft_ms_p95": ("p95_ttft_ms", 17),
}
SCHEDULES = {
    "rtx4090-llama-3.1-8b": Settings(max_seqs=256, kv_tokens=41_408),
    "rtxpro6000-qwen3-32b": Settings(max_seqs=128),
}


def command(folder, line):
    done = subprocess.run([TIDEGAUGE, *line.split(), "--json"], cwd=folder, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def fitted_on(store, name, **was):
    with reading(store) as db:
        return fit_runs(db, [find_run(db, name)], None, was, lambda _: None).fit


def open_test(test):
    """The traffic that `vllm bench serve` made, but for its luck."""
    count, seats = test["num_prompts"], test["max_concurrency"]

    def traffic(seed):
        random = np.random.default_rng(seed)
        times_s = np.cumsum(random.gamma(test["burstiness"], size=count))
        times_s *= count / test["request_rate"] / times_s[-1]
        sizes = []
        for total in (test["total_input_tokens"], test["total_output_tokens"]):
            shares = random.uniform(0.1, 1.9, count)
            sizes.append(np.maximum(2, shares / shares.mean() * total / test["completed"]).astype(int).tolist())
        sessions = [Session(at_s, [Ask(*own)]) for at_s, *own in zip(times_s.tolist(), *sizes, strict=True)]
        return Workload(sessions, [(at_s, math.inf) for at_s in times_s[:seats].tolist()] if seats else ())

    return traffic


def fit_profile_s(fitted):
    """How long `grid --profile fit` would take there, with a prefix cache."""
    plan, took_s = PROFILES["fit"], 0

    def burst_s(asks):
        jobs = replay(Workload([Session(0, [ask]) for ask in asks]), gb10_like, fitted.cost).jobs
        return max(job.ended_s for job in jobs) + fitted.cost.request_s

    gb10_like = Settings(token_budget=fitted.settings.token_budget)
    for depth, users, _ in plan.trials():
        took_s += users * burst_s([Ask(depth, 1)]) if depth else 0
        took_s += burst_s([Ask(depth + plan.prompt_tokens, plan.output_tokens, cached_tokens=depth)] * users)
    return took_s


def gb10(options, scratch):
    errors, held, budgets, profile_s = defaultdict(list), defaultdict(list), [], []
    for folder in sorted(path for path in (options.shared / "samples/gb10-runs").iterdir() if path.is_dir()):
        store = scratch / "gb10.duckdb"
        tidegauge.import_files(sorted(folder.glob("0*.md")), store, name=folder.name)
        given = re.search(r"batched-tokens (\d+)", (folder / "meta.json").read_text())
        budget = int(given[1]) if given else 2048
        fitted, unaided = (
            fitted_on(store, folder.name, token_budget=budget, prefix_cache=False),
            fitted_on(store, folder.name),
        )
        budgets.append(unaided.settings.token_budget == budget if "token_budget" in unaided.inferred else None)
        profile_s.append(fit_profile_s(fitted))
        for test in (json.loads(path.read_text()) for path in sorted(folder.glob("[01]*.json"))):
            traffic = open_test(test)
            found = forecast(fitted, fitted.settings, Question(traffic, typical_seed(fitted, fitted.settings, traffic)))
            for name, (theirs, _) in GB10_TARGETS.items():
                errors[name].append(100 * abs(found.figures[name].value / test[theirs] - 1))
                held[name].append(100 * (found.figures[name].low <= test[theirs] <= found.figures[name].high))
    print(f"{len(budgets)} runs, {len(errors['tpot_ms_p50'])} open tests")
    print(f"Token budgets inferred rightly: {budgets.count(True)}, and wrongly: {budgets.count(False)}")
    print(f"grid --profile fit, predicted: {statistics.median(profile_s) / 60:.1f} minutes at the median")
    for name, (_, target) in GB10_TARGETS.items():
        print(f"{name}: p90 {np.quantile(errors[name], 0.9):.0f}%, interval held {statistics.fmean(held[name]):.0f}%")
        yield check(f"{name}, median error", statistics.median(errors[name]), "%", at_most=target)
    yield check("intervals that held", float(np.mean(list(held.values()))), "%", at_least=70, at_most=90)


def schedules(options, scratch):
    """The later requests got in the first third's way, so the fit is told their arrivals and sizes."""
    for name, settings in SCHEDULES.items():
        lines = (options.shared / "samples/vllm-schedules" / name / "requests.jsonl").read_text().splitlines()
        rows = sorted(map(json.loads, lines), key=lambda row: row["queued_ts"])
        asks, third = [Ask(row["input_toks"], row["output_toks"]) for row in rows], len(rows) // 3
        sessions = [
            Session(row["queued_ts"] - rows[0]["queued_ts"], [ask]) for row, ask in zip(rows, asks, strict=True)
        ]
        readings = []
        for row, ask in zip(rows[:third], asks, strict=False):
            per_token_s = (row["last_token_ts"] - row["first_token_ts"]) / (ask.output_tokens - 1)
            readings.append(Reading(Span.FIRST_TOKEN, [ask], row["first_token_ts"] - row["queued_ts"]))
            readings.append(Reading(Span.DECODE, [ask], per_token_s))

        def errors(known, readings=readings, settings=settings, sessions=sessions, rows=rows, third=third):
            episodes = [Episode(known, readings[start : start + 24]) for start in range(0, len(readings), 24)]
            cost = fit(episodes, settings, {}).cost
            whole_s = [
                job.ended_s - job.sent_s + cost.request_s for job in replay(Workload(sessions), settings, cost).jobs
            ]
            return (
                100 * np.abs(np.divide(whole_s, [row["last_token_ts"] - row["queued_ts"] for row in rows]) - 1)[third:]
            )

        found = errors(sessions)
        print(f"{name}: p90 {np.quantile(found, 0.9):.1f}%, worst {found.max():.1f}%")
        print(f"  Median, if the fit knows of no later request: {np.median(errors(sessions[:third])):.1f}%")
        yield check(f"{name}, median error of a whole reply", float(np.median(found)), "%", at_most=10)


@contextlib.contextmanager
def served(folder, model_file, slots, replicas):
    with contextlib.ExitStack() as stack:
        flags = f"-np {slots} -c {1024 * slots}"
        urls = [stack.enter_context(llama_server("llama-server", model_file, flags)) for _ in range(replicas)]
        yield f"http://127.0.0.1:{stack.enter_context(nginx('nginx', folder, urls))}" if urls[1:] else urls[0]


def llama_once(folder, model_file, tried, requests):
    """Every prediction is made before any setting is run."""
    sizes = "--prompt-tokens 48 --output-tokens 32"
    with served(folder, model_file, 4, 1) as url:
        command(folder, f"grid --target {url} --depth 0 --users 1,2,4 {sizes} --repeats 4 --name box")
    load = f"synthetic --users 8 --requests {requests} {sizes}"
    predicted = [
        command(folder, f"predict {load} --fit box --set max_seqs={slots} --set replicas={replicas}")["predictions"][0]
        for slots, replicas in tried
    ]
    rates = []
    for (slots, replicas), prediction in zip(tried, predicted, strict=True):
        with served(folder, model_file, slots, replicas) as url:
            real = command(folder, f"run {load} --target {url}")["run"]["run_id"]
        for own in command(folder, f"compare {prediction['run_id']} {real}")["prediction_errors"]:
            both = f"{own['predicted']['value']:,.0f} for {own['measured']:,.0f}"
            name = f"{replicas} x {slots} slots, {own['figure']} ({both})"
            if own["figure"] in ("output_tokens_per_s", "latency_ms_p50"):
                yield check(name, 100 * abs(own["error"]), "% out", at_most=20)
            else:
                print(f"       {name}: {100 * abs(own['error']):.1f}% out")
            rates += [(own["predicted"]["value"], own["measured"])] if own["figure"] == "output_tokens_per_s" else []
    yield check("in the right order", int(sorted(rates) == sorted(rates, key=lambda pair: pair[1])), "", at_least=1)


def llama(options, scratch):
    if not options.short:
        return list(llama_once(scratch, options.model, [(1, 1), (8, 1), (4, 2)], 64))
    # A shared machine's own speed may change between the fit and the run, so CI gets three tries.
    return [any(all(list(llama_once(scratch, options.model, [(1, 1), (8, 1)], 24))) for _ in range(3))]


def agents_tokens_per_s(users, context_tokens, kv_tokens):
    """Each agent keeps a long context, and adds 100 tokens a turn. Their first turns are left out."""
    sessions = []
    for user in range(users):
        own = [[(user, context_tokens), (1000 + turn, 100)] for turn in range(30)]
        sessions.append(Session(0, [Ask(context_tokens + 100, 250, prefix_of(texts), pause_s=2) for texts in own]))
    settings = gb10_settings(users, kv_tokens)
    jobs = replay(Workload(sessions), settings, GB10_COST).jobs[3 * users : -3 * users]
    return 250 * len(jobs) / (jobs[-1].sent_s - jobs[0].sent_s)


def published(options, scratch):
    with simulator("fpga") as fpga:
        command(scratch, f"run chat --target {fpga.target} --users 20 --duration 30s --seed 1 --name light")
    [found] = command(scratch, "predict synthetic --users 2000 --duration 60s --fit light")["predictions"]
    print(f"The FPGA at 2,000, p95: {found['latency_ms_p95']}")
    yield check(
        "error against the published 9.4 s", 100 * abs(found["latency_ms_p95"]["value"] / 9400 - 1), "%", at_most=10
    )
    print("Predicted tokens/s at 4, 8, 12 and 16 in flight. Published for long prompts: 81, 113, unknown and 87")
    for tokens in (4000, 30_000):
        fresh = (Session(0, [Ask(tokens, 250)]) for _ in range(10**6))
        rates = [
            ClientRecords.of(
                replay(Workload(fresh, [(0, math.inf)] * n, requests=300), gb10_settings(n), GB10_COST), math.inf
            )
            for n in (4, 8, 12, 16)
        ]
        print(f"  new prompts of {tokens:,} tokens:", *(round(seen.headline("output_tokens_per_s")) for seen in rates))
    for tokens in (30_000, 47_000, 47_500, 48_000, 60_000):
        rates = [round(agents_tokens_per_s(users, tokens, 760_000)) for users in (4, 8, 12, 16)]
        print(f"  cached contexts of {tokens:,} tokens, in a KV cache of 760,000:", *rates)


def speed(options, scratch):
    with writing(scratch / "tidegauge.duckdb") as db:
        plant_modelled(db, "day", sessions=33_400, turns=3, length_s=86_400, replicas=2)
    began_s = time.monotonic()
    fitted_on(scratch / "tidegauge.duckdb", "day")
    yield check("a fit", time.monotonic() - began_s, "s", at_most=10)
    took_s = []
    for values in ("12", "8,12,16"):
        began_s = time.monotonic()
        found = command(scratch, f"predict replay --from-run day --fit day --set max_seqs={values} --slo ttft.p95<2s")
        took_s.append(time.monotonic() - began_s)
    print(f"{found['predictions'][0]['requests']:,} requests. The whole command took {took_s[0]:.1f} s for one setting")
    yield check("each further setting", (took_s[1] - took_s[0]) / 2, "s", at_most=10)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gb10, schedules, llama, published, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    parser.add_argument("--model")
    parser.add_argument("--short", action="store_true", help="for CI: llama, on one replica")
    arguments, results = parser.parse_args(), []
    for chosen in arguments.parts:
        with tempfile.TemporaryDirectory() as temporary:
            results += parts[chosen](arguments, Path(temporary))
    sys.exit(not all(results))
