"""Seeded days of traffic in virtual time, healthy or with a planted fault, or two at once.

The servers here share no code with the simulators, and their costs have another form than the one that the diagnosis
fits. Each replica has a number of slots and a queue. Its running requests slow each other, and a prompt that is being
computed slows them most. On some days a second model has servers of its own, and on some the clients try again.
"""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass, field, replace
from random import Random

from telemetry.records import Cancellation, Outcome, Request

T0 = 1_798_000_000
DAY_S = 86_400
# What is known of each request: all that `run` or `record` keeps, a proxy's log, or a table of times and tokens.
VIEWS = ("run", "record", "log", "table")
# Each fault, the cause that should be named, and the views that hold what it takes to tell.
FAULTS = {
    "refused": ("outage", VIEWS),
    "hung": ("outage", VIEWS),
    "server errors": ("errors", VIEWS),
    "one replica's errors": ("errors", VIEWS[:3]),
    "size limit": ("errors", VIEWS),
    "proxy timeout": ("errors", VIEWS),
    "freeze that thaws": ("outage", VIEWS),
    "frozen replica": ("stall", VIEWS[:3]),
    "repeated pauses": ("stall", VIEWS[:2]),
    "all slower": ("slowdown", VIEWS),
    "one slower": ("slowdown", VIEWS[:3]),
    "creep": ("slowdown", VIEWS),
    "noisy client": ("noisy_client", VIEWS[1:]),
    "surge": ("traffic_surge", VIEWS),
    "longer prompts": ("heavier_requests", VIEWS),
    "longer replies": ("heavier_requests", VIEWS),
    "lost cache": ("cache_loss", VIEWS[:2]),
    "long prefill": ("long_prefill", VIEWS[1:]),
    "cold starts": ("cold_start", VIEWS),
    "lost drafts": ("draft_collapse", VIEWS[:2]),
    "dropped replica": ("lost_capacity", VIEWS[:3]),
    "slow link": ("network_delay", VIEWS[:3]),
    "failed start": ("failed_start", VIEWS),
    "fewer slots": ("config_change", VIEWS[:2]),
    "bad deploy": ("slowdown", VIEWS),
    "slower, with longer prompts": ("slowdown", VIEWS),
    "slower, beside a crash loop": ("slowdown", VIEWS),
    "evicting client": ("noisy_client", VIEWS[1:2]),
    "one slower, and a size limit": ("slowdown", VIEWS[:3]),
    "noisy client, and server errors": ("noisy_client", VIEWS[1:]),
}
# What the servers and the clients do in a fault, where its name does not say.
MADE_OF = {
    "failed start": ("refused",),
    "bad deploy": ("all slower",),
    "slower, with longer prompts": ("all slower", "somewhat longer prompts"),
    "slower, beside a crash loop": ("all slower",),
    "evicting client": ("noisy client", "lost cache"),
    "one slower, and a size limit": ("one slower", "size limit"),
    "noisy client, and server errors": ("noisy client", "server errors"),
}
ALSO_ERRORS = ("one slower, and a size limit", "noisy client, and server errors")  # both causes must be named
ON_ONE_REPLICA = (
    "one replica's errors", "frozen replica", "repeated pauses", "one slower", "dropped replica", "slow link",
    "one slower, and a size limit",
)  # fmt: skip
FREEZES = ("hung", "freeze that thaws", "frozen replica", "repeated pauses", "cold starts")
ON_A_BUSY_DAY = {"dropped replica": 1.6, "fewer slots": 1.3}  # or they would seldom delay anybody
HELD_TIMES, LONGEST_PREFILL_S = 30, 400
MODELS = ("main", "other")
NOISY = "batch-job"
FEWEST_IN_A_FAULT = 40  # requests, at the day's mean rate


def log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


@dataclass
class Job:
    number: int
    sent_s: float
    client: str
    prompt: int
    cached: int
    output: int
    luck: float  # multiplies its cost
    draw: float  # decides whether a fault or chance fails it
    replica: int | None = None
    left_s: float = 0.0  # of its present phase, if it ran alone
    first_s: float | None = None
    end_s: float | None = None
    status: int = 200
    gave_up: bool = False
    frozen_s: float = 0.0  # after its first token
    pause_s: float = 0.0  # the part of that which is going on now
    longest_pause_s: float = 0.0
    began_s: float | None = None  # when it left the queue
    retries: int = 0
    link_s: float = 0.0  # that the network added
    is_huge: bool = False  # while its prompt is read, the others hardly move


@dataclass
class Fault:
    name: str
    start_s: float
    end_s: float
    strength: float
    replica: int | None
    spells: list[tuple[float, float]]  # in which it acts
    failing_share: float

    def does(self, *names):
        return any(name in names for name in MADE_OF.get(self.name, [self.name]))

    def is_on(self, at_s, replica=None):
        is_there = replica is None or self.replica in (None, replica)
        return is_there and any(start_s <= at_s < end_s for start_s, end_s in self.spells)


@dataclass
class Day:
    """A deployment and its traffic, drawn from a seed."""

    seed: object
    fault_name: str | None = None
    beside: "Day | None" = None  # the day whose second model this is
    speeds: list[float] = field(init=False)

    def __post_init__(self):
        random, name = Random(f"day {self.seed}"), self.fault_name
        self.view = random.choice(FAULTS[name][1] if name else VIEWS)
        self.length_s = log_uniform(random, 90, DAY_S)
        if self.beside:  # its users come for a part of the day, which changes the mix
            self.view, self.length_s = self.beside.view, self.beside.length_s * random.uniform(0.2, 1)
        self.start_s = random.uniform(0, self.beside.length_s - self.length_s) if self.beside else 0
        requests = log_uniform(random, max(150, self.length_s / 120), min(20_000, max(150, self.length_s * 20)))
        self.per_s = requests / self.length_s
        self.speeds = [1.0] + [random.uniform(1, 1.6) for _ in range(random.randint(name in ON_ONE_REPLICA, 2))]
        self.speeds = self.speeds[: 1 if name in ("cold starts", "long prefill") else None]
        self.slots, self.crowding = random.choice((4, 8, 12, 16)), random.uniform(0.04, 0.25)
        self.least_conn = random.random() < 0.6
        self.rhythm, self.phase = random.uniform(0, 0.7), random.uniform(0, 2 * math.pi)
        self.prompt, self.output = log_uniform(random, 50, 4000), log_uniform(random, 20, 400)
        self.size_spread = random.choice((0.0, 0.3, 0.7, 1.0))
        is_cached = name in ("lost cache", "evicting client")
        self.cached_share = random.uniform(0.6, 0.95) if is_cached else random.choice((0, 0, 0.5, 0.8))
        self.turns = random.choice((1, 1, 3, 6))
        self.noise, self.wander = random.uniform(0.03, 0.2), random.uniform(0, 0.1)
        self.failing, self.stopping = random.choice((0, 0, 0.001, 0.005)), random.choice((0, 0.01))
        self.headers_at_once, self.logs_request_length = random.random() < 0.5, random.random() < 0.5
        self.logs_request_length |= name in ("longer prompts", "long prefill")
        # The time of a typical request follows from how full the servers are to be at the day's peak.
        self.prefill_share = random.uniform(0.05, 0.35)
        when_full = self.slowing(self.slots, self.slots * self.prefill_share)
        capacity = sum(self.slots / when_full / speed for speed in self.speeds)
        mean_s = random.uniform(0.05, 0.5) * ON_A_BUSY_DAY.get(name, 1) * capacity / (self.per_s * (1 + self.rhythm))
        self.reply_s = min(mean_s / math.exp(self.size_spread**2 / 2), 20, self.length_s / 60)
        self.patience_s = max(30, 40 * self.reply_s)
        self.fault = self._draw_fault(Random(f"fault {self.seed}")) if name else None
        if name in ("freeze that thaws", "cold starts", "long prefill"):
            self.patience_s = max(self.patience_s, 3 * max(end_s - start_s for start_s, end_s in self.fault.spells))
        extras = Random(f"extras {self.seed}")
        self.most_retries, self.is_watched = extras.choice((0, 0, 2)), extras.random() < 0.4 and self.view in VIEWS[:2]
        self.is_watched |= name in ("lost drafts", "fewer slots")
        self.other = Day(f"{self.seed} other", beside=self) if extras.random() < 0.3 and not self.beside else None

    def slowing(self, running, prefilling):
        return (1 + self.crowding * max(running - 1, 0)) ** 0.85 + 0.5 * max(prefilling - 0.5, 0)

    def _draw_fault(self, random):
        name, longest_s = self.fault_name, 0.35 * self.length_s
        shortest_s = max(20, FEWEST_IN_A_FAULT / self.per_s, 8 * self.reply_s)
        lasting_s = log_uniform(random, min(shortest_s, longest_s), longest_s)
        start_s = random.uniform(0.2 * self.length_s, 0.95 * self.length_s - lasting_s)
        if random.random() < 0.2:
            start_s = random.uniform(0.02, 0.2) * self.length_s
        if name == "creep":
            start_s = random.uniform(0.2, 0.6) * self.length_s
            lasting_s = self.length_s - start_s
        elif name == "bad deploy":
            start_s = max(random.uniform(0.05, 0.3) * self.length_s, FEWEST_IN_A_FAULT / self.per_s)
            lasting_s = self.length_s - start_s
        elif name == "long prefill":
            lasting_s = min(lasting_s, LONGEST_PREFILL_S)
        strength = log_uniform(random, *((0.02, 0.7) if FAULTS[name][0] == "errors" else (1.3, 8)))
        replica = random.randrange(len(self.speeds)) if name in ON_ONE_REPLICA else None
        spells = [(start_s, start_s + lasting_s)]
        if name == "repeated pauses":
            pause_s = min(max(4, 4 * self.reply_s, lasting_s / 100), lasting_s / 9)
            starts_s = [start_s + 4 * pause_s * n for n in range(math.ceil(lasting_s / pause_s / 4))]
            spells = [(at_s, at_s + pause_s) for at_s in starts_s]
        elif name == "cold starts":
            spells = self._loads(random, max(5, 3 * strength * self.reply_s))
        failing_share = random.uniform(0.1, 0.4) if name in ALSO_ERRORS else strength
        return Fault(name, spells[0][0], spells[-1][1], strength, replica, spells, failing_share)

    def _loads(self, random, load_s):
        """Each begins with a request. The traffic falls silent before it, for longer than the model is kept."""
        self.unloaded_after_s = max(30, 15 * self.turns / self.per_s, 2 * load_s)
        count = random.randint(2, 6)
        self.length_s = max(self.length_s, 3 * count * self.unloaded_after_s)
        starts_s = [self.length_s * (n + 0.8) / count for n in range(count)]
        return [(at_s, at_s + load_s) for at_s in starts_s]

    def _sessions(self, random, per_s, start_s, end_s, client=None):
        """Each session has a prompt size of its own, and its turns follow each other closely."""
        at_s, peak_per_s = start_s, per_s / self.turns * (1 + self.rhythm)
        while (at_s := at_s + random.expovariate(peak_per_s)) < end_s:
            now = 1 + self.rhythm * math.sin(2 * math.pi * at_s / DAY_S + self.phase) * (self.length_s > 3600)
            if random.random() * (1 + self.rhythm) > now:
                continue
            who, sent_s = client or f"v{random.randrange(40)}", at_s
            prompt = self.prompt * random.lognormvariate(0, self.size_spread)
            while sent_s < end_s:
                tokens = max(5, round(prompt * random.uniform(0.9, 1.1)))
                output = max(4, round(self.output * random.lognormvariate(0, self.size_spread)))
                cached = round(tokens * self.cached_share * random.uniform(0.9, 1.04))
                yield Job(0, sent_s, who, tokens, cached, output, random.lognormvariate(0, self.noise), random.random())
                if random.random() < 1 / self.turns:
                    break
                sent_s += self.reply_s * (1.5 + random.expovariate(1))

    def jobs(self, fault):
        random = Random(f"traffic {self.seed}")
        jobs = list(self._sessions(random, self.per_s, 0, self.length_s))
        for number, job in enumerate(jobs, 1):
            job.number = number
        if not fault:
            return sorted(jobs, key=lambda job: job.sent_s)
        for job in (job for job in jobs if fault.is_on(job.sent_s)):
            if fault.does("longer prompts"):
                job.prompt = round(job.prompt * 2 * fault.strength)
            elif fault.does("somewhat longer prompts"):
                job.prompt, job.cached = round(job.prompt * 1.4), round(job.cached * 1.4)
            elif fault.does("longer replies"):
                job.output = round(job.output * fault.strength)
            elif fault.does("lost cache"):
                job.cached = round(job.cached / fault.strength**2)
        if fault.does("surge"):
            jobs += self._sessions(random, self.per_s * (fault.strength - 1), fault.start_s, fault.end_s)
        elif fault.does("noisy client"):
            heavy, is_cached = random.choice((1, 3)), not fault.does("lost cache")
            added = self._sessions(random, self.per_s * fault.strength / heavy, fault.start_s, fault.end_s, NOISY)
            jobs += (
                replace(job, prompt=job.prompt * heavy, output=job.output * heavy, cached=job.cached * is_cached)
                for job in added
            )
        elif fault.does("long prefill"):
            times = (fault.end_s - fault.start_s) / (self.reply_s * self.prefill_share * 0.85)
            prompt = round(times * self.prompt * (1 - self.cached_share))
            jobs.append(Job(0, fault.start_s, NOISY, prompt, 0, round(self.output), 1, 0.5, is_huge=True))
        elif fault.does("cold starts"):
            for start_s, _ in fault.spells:
                waking = min(jobs, key=lambda job: abs(job.sent_s - start_s))
                jobs = [job for job in jobs if not start_s - self.unloaded_after_s < job.sent_s < start_s]
                jobs.append(replace(waking, number=0, sent_s=start_s + 0.001, draw=0.5))
        return sorted(jobs, key=lambda job: job.sent_s)

    def simulate(self, fault, until_s=math.inf):
        return _Servers(self, fault).serve([job for job in self.jobs(fault) if job.sent_s < until_s])

    def address(self, replica):
        return None if replica is None else f"10.0.{int(bool(self.beside))}.{replica + 1}:8000"

    def record(self, job, place):
        """The job, as this day's view has it."""
        latency_ms, is_ok = (job.end_s - job.sent_s) * 1000, job.status == 200 and not job.gave_up
        ttft_ms = None if job.first_s is None or job.status != 200 else (job.first_s - job.sent_s) * 1000
        is_stopped = is_ok and self.view != "run" and 1 - job.draw < self.stopping
        timed_out = Outcome.TIMEOUT if self.view in ("run", "table") else Outcome.CANCELLED
        outcome = Outcome.OK if is_ok else timed_out if job.gave_up else Outcome.HTTP_ERROR
        sent_at, model = T0 + self.start_s + job.sent_s, MODELS[bool(self.beside)]
        row = Request(f"{model}{place}", sent_at, "chat", outcome, visitor=job.client, latency_ms=latency_ms)
        row.http_status, row.model = job.status, model
        if self.view == "log":
            row.model, row.api = None, "embeddings" if self.beside else "chat"  # a log has only the path
            has_headers = job.status == 200 and (self.headers_at_once or ttft_ms is not None)
            at_once_ms = 5 * job.luck + 1000 * job.link_s
            row.header_ms = None if not has_headers else at_once_ms if self.headers_at_once else ttft_ms
            row.http_status = 499 if job.gave_up and not has_headers else job.status
            row.body_bytes = 400 + 230 * job.output if is_ok else 0 if job.gave_up and ttft_ms is None else 170
            row.outcome = Outcome.OK if job.gave_up and row.body_bytes else outcome  # a proxy logs it as a 200
            row.request_bytes = 300 + 4 * job.prompt if self.logs_request_length else None
            row.backend = self.address(job.replica)
            return row
        row.asked_prompt_tokens = job.prompt if self.view == "run" else None
        if is_ok:
            row.prompt_tokens, row.output_tokens = job.prompt, job.output
        if self.view == "table":
            return row
        row.visitor = f"s{place}" if self.view == "run" else job.client
        # A reply names its replica in its headers.
        row.backend = self.address(job.replica) if self.headers_at_once or not job.gave_up or ttft_ms else None
        row.ttft_ms, row.chunks = ttft_ms, None if ttft_ms is None else job.output if is_ok else 1
        if is_ok:
            row.cached_tokens, row.tpot_ms = job.cached, (latency_ms - ttft_ms) / (job.output - 1)
            row.max_gap_ms = max(
                3 * (latency_ms - ttft_ms - job.frozen_s * 1000) / job.output, job.longest_pause_s * 1000
            )
        if is_stopped:
            row.outcome = Outcome.CANCELLED
        row.error = Cancellation.ON_PURPOSE if row.outcome is Outcome.CANCELLED else None
        return row


class _Servers:
    def __init__(self, day, fault):
        self._day, self._fault = day, fault
        count, random = len(day.speeds), Random(f"wander {day.seed}")
        self._running, self._waiting = [[] for _ in range(count)], [deque() for _ in range(count)]
        self._advanced_s, self._turn, self._deadlines = [0.0] * count, itertools.count(), []
        self._due_s, self._factors = [math.inf] * count, [[] for _ in range(count)]
        self._waves = [(log_uniform(random, 30, 3600), random.uniform(0, 7)) for _ in range(3)]
        self._timeout_s, self._retries, self._retried, self._luck = math.inf, [], [], Random(f"retries {day.seed}")

    def _does(self, *names):
        return bool(self._fault) and self._fault.does(*names)

    def _cost_factor(self, replica, at_s):
        day, fault, running = self._day, self._fault, self._running[replica]
        factor = day.speeds[replica] * day.slowing(len(running), sum(job.first_s is None for job in running))
        if any(job.is_huge and job.first_s is None for job in running):
            factor = day.speeds[replica]
        factor *= math.exp(day.wander * sum(math.sin(2 * math.pi * at_s / s + phase) for s, phase in self._waves) / 1.5)
        if not fault or not fault.is_on(at_s, replica):
            return factor
        if self._does("creep"):
            return factor * fault.strength ** ((at_s - fault.start_s) / (fault.end_s - fault.start_s))
        if self._does(*FREEZES):
            return math.inf
        return factor * fault.strength if self._does("all slower", "one slower") else factor

    def _own_factors(self, replica, at_s):
        """For each running job."""
        running = self._running[replica]
        factor = self._cost_factor(replica, at_s) if running else 1.0
        if any(job.is_huge and job.first_s is None for job in running):
            return [factor if job.is_huge else factor * HELD_TIMES for job in running]
        if self._does("lost drafts") and self._fault.is_on(at_s):
            return [factor if job.first_s is None else factor * self._fault.strength for job in running]
        return [factor] * len(running)

    def _advance(self, replica, to_s):
        """Does the work since the replica was last looked at."""
        day, running, from_s = self._day, self._running[replica], self._advanced_s[replica]
        for job, factor in list(zip(running, self._factors[replica], strict=True)):
            job.left_s -= (to_s - from_s) / factor
            if factor < math.inf and to_s > from_s:
                job.pause_s = 0.0
            elif job.first_s is not None:
                job.frozen_s, job.pause_s = job.frozen_s + to_s - from_s, job.pause_s + to_s - from_s
                job.longest_pause_s = max(job.longest_pause_s, job.pause_s)
            if job.left_s <= 1e-7 and job.first_s is None:
                job.first_s = to_s
                job.left_s = job.luck * day.reply_s * (1 - day.prefill_share) * job.output / day.output
            elif job.left_s <= 1e-7:
                job.end_s = to_s
                running.remove(job)
        self._advanced_s[replica], self._factors[replica] = to_s, [1.0] * len(running)

    def _schedule(self, replica, now_s):
        day, running, waiting = self._day, self._running[replica], self._waiting[replica]
        has_fewer = self._does("fewer slots") and self._fault.is_on(now_s)
        while waiting and len(running) < (math.ceil(day.slots / 2 / self._fault.strength) if has_fewer else day.slots):
            if (job := waiting.popleft()).end_s is None:
                uncached = (job.prompt - job.cached) / (day.prompt * (1 - day.cached_share))
                job.left_s = job.luck * day.reply_s * day.prefill_share * (0.15 + 0.85 * uncached)
                job.began_s = now_s
                running.append(job)
        self._factors[replica] = factors = self._own_factors(replica, now_s)
        left_s = (max(job.left_s, 1e-7) * factor for job, factor in zip(running, factors, strict=True))
        self._due_s[replica] = now_s + min(left_s, default=math.inf)

    def _refusal(self, job):
        fault = self._fault
        if fault and fault.is_on(job.sent_s, job.replica):
            if fault.does("refused"):
                return 502
            if fault.does("server errors", "one replica's errors") and job.draw < fault.failing_share:
                return 500
        if self._does("size limit") and fault.is_on(job.sent_s) and job.prompt > self._largest_prompt:
            return 413
        return 500 if job.draw < self._day.failing else None

    def _arrive(self, job):
        day, count, turn = self._day, len(self._running), next(self._turn)
        held = [len(r) + sum(j.end_s is None for j in w) for r, w in zip(self._running, self._waiting, strict=True)]
        pool = [n for n in range(count) if not (self._does("dropped replica") and self._fault.is_on(job.sent_s, n))]
        job.replica = min(pool, key=lambda n: (held[n] * day.least_conn, (n - turn) % count))
        if status := self._refusal(job):
            job.status, job.end_s = status, job.sent_s + 0.004 * job.luck
            job.replica = job.replica if status == 500 else None
            self._try_again(job)
            return
        self._advance(job.replica, job.sent_s)
        self._waiting[job.replica].append(job)
        self._schedule(job.replica, job.sent_s)
        is_limited = self._does("proxy timeout") and self._fault.is_on(job.sent_s)
        wait_s = self._timeout_s if is_limited else day.patience_s
        heapq.heappush(self._deadlines, (job.sent_s + wait_s, turn, job, is_limited))

    def _expire(self, at_s, turn, job, is_the_proxys):
        if job.end_s is not None:
            return
        self._advance(job.replica, at_s)
        is_flowing = job.first_s is not None and job.pause_s < self._day.patience_s * 0.99
        if job.end_s is None and is_flowing and not is_the_proxys:
            heapq.heappush(self._deadlines, (at_s + self._day.patience_s - job.pause_s, turn, job, False))
        elif job.end_s is None:
            job.end_s, job.gave_up, job.status = at_s, not is_the_proxys, 504 if is_the_proxys else 200
            if job in self._running[job.replica]:
                self._running[job.replica].remove(job)
            self._try_again(job)
        self._schedule(job.replica, at_s)

    def _try_again(self, job):
        """As OpenAI's own client does: twice, after a short wait, unless the request itself was at fault."""
        if job.retries < self._day.most_retries and job.status != 413:
            sent_s = job.end_s + 0.5 * 2**job.retries
            again = Job(0, sent_s, job.client, job.prompt, job.cached, job.output, job.luck, self._luck.random())
            again.retries = job.retries + 1
            self._retried.append(again)
            heapq.heappush(self._retries, (sent_s, len(self._retried), again))

    def serve(self, jobs):
        fault, arrivals = self._fault, deque(jobs)
        if self._does("size limit", "proxy timeout"):  # each limit is set where it cuts off the wanted share
            place = int(len(jobs) * (1 - fault.failing_share))
            self._largest_prompt = sorted(job.prompt for job in jobs)[place]
            self._timeout_s = sorted(job.end_s - job.sent_s for job in self._day.simulate(None))[place]
        edges = deque(itertools.chain(*fault.spells) if fault else [])
        while arrivals or self._deadlines or self._retries:
            times = (
                min(self._due_s),
                arrivals[0].sent_s if arrivals else math.inf,
                self._deadlines[0][0] if self._deadlines else math.inf,
                edges[0] if edges else math.inf,
                self._retries[0][0] if self._retries else math.inf,
            )
            now_s = min(times)
            if now_s == times[1]:
                self._arrive(arrivals.popleft())
            elif now_s == times[4]:
                self._arrive(heapq.heappop(self._retries)[-1])
            elif now_s == times[2]:
                self._expire(*heapq.heappop(self._deadlines))
            else:
                for replica in range(len(self._running)) if now_s == times[3] else [self._due_s.index(now_s)]:
                    self._advance(replica, now_s)
                    self._schedule(replica, now_s)
                if now_s == times[3]:
                    edges.popleft()
        if self._does("slow link"):
            for job in (job for job in jobs if fault.is_on(job.sent_s, job.replica) and job.first_s is not None):
                job.link_s = (fault.strength - 1) * self._day.reply_s * self._luck.uniform(0.97, 1.03)
                job.first_s, job.end_s = job.first_s + job.link_s, job.end_s + job.link_s
        return jobs + self._retried
