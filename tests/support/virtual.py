"""Long stories in virtual time, on the simulators' pure engines. Nothing here sleeps or opens a socket."""

import heapq
import itertools

from loadgen.sim.engine import Engine
from loadgen.sim.proxy import UPSTREAM_NAME, Peer, Upstreams
from perfmodel.work import Ask
from support.rows import T0
from telemetry.records import Batch, Outcome, Request, Sample, Tick
from telemetry.wire.reply import Reply


class Clock:
    """Seconds from T0."""

    def __init__(self):
        self.now_s, self._due, self._order = 0.0, [], itertools.count()

    def at(self, at_s, action):
        heapq.heappush(self._due, (at_s, next(self._order), action))

    def every(self, gap_s, action, from_s=0.0, until_s=1e9):
        def repeat():
            action()
            self.every(gap_s, action, from_s + gap_s, until_s)

        if from_s < until_s:
            self.at(from_s, repeat)

    def run_until(self, until_s):
        while self._due and self._due[0][0] <= until_s:
            self.now_s, _, action = heapq.heappop(self._due)
            action()
        self.now_s = until_s


class Client:
    """Stands for a worker: it times replies with the real `Reply`, and gathers their records and its ticks."""

    def __init__(self, clock, server):
        self._clock, self._server, self._batch = clock, server, Batch()
        self._ids, self._ended_tokens, self._ticked_tokens = itertools.count(), 0, 0
        self.open = {}
        clock.every(0.25, self._tick, 0.25)

    def send(self, prompt_tokens=200, output_tokens=20, then=lambda: None, visitor=None):
        """A visitor's prompts are all the same, so they may be cached."""
        name, now_s = str(next(self._ids)), self._clock.now_s
        record = Request(name, T0 + now_s, "synthetic", Outcome.CANCELLED, session_id=name, visitor=visitor, late_ms=0)
        reply = self.open[name] = Reply(record, now_s)
        self._batch.opened.append(record)

        def end(outcome):
            reply.close(self._clock.now_s, outcome)
            self._ended_tokens += self.open.pop(name).tokens
            self._batch.requests.append(record)
            then()

        self._server.serve(reply, prompt_tokens, output_tokens, end)

    def take_batch(self):
        batch, self._batch = self._batch, Batch()
        return batch

    def _tick(self):
        tokens = self._ended_tokens + sum(reply.tokens for reply in self.open.values())
        tick = Tick("w0", T0 + self._clock.now_s, 250, 0, 0, tokens - self._ticked_tokens, len(self.open), True)
        self._batch.ticks.append(tick)
        self._ticked_tokens = tokens


class Queue:
    """One server that takes the same time over each request."""

    def __init__(self, clock, service_s):
        self._clock, self._service_s, self._free_s = clock, service_s, 0.0

    def serve(self, reply, _prompt_tokens, output_tokens, end):
        self._free_s = max(self._free_s, self._clock.now_s) + self._service_s
        self._clock.at(self._free_s, lambda: (reply.output(self._clock.now_s, output_tokens), end(Outcome.OK)))


class Replica:
    def __init__(self, clock, address="a:8000", **engine_options):
        self._clock, self.address, self._engine_options = clock, address, engine_options
        self._boot()

    def _boot(self):
        self.is_up, self._is_stepping, self._started_s = True, False, T0 + self._clock.now_s
        self._engine, self._served = Engine(**self._engine_options), {}

    def serve(self, reply, prompt_tokens, output_tokens, end):
        job = self._engine.add(
            Ask(
                prompt_tokens,
                output_tokens,
                [(reply.record.visitor or (reply.record.request_id, reply.record.sent_at), prompt_tokens)],
            )
        )
        self._served[job] = reply, end
        if not self._is_stepping:
            self._step()

    def _step(self):
        engine = self._engine
        self._is_stepping = engine.has_work
        if self._is_stepping:
            step_s, advanced = engine.step()
            self._clock.at(self._clock.now_s + step_s, lambda: self._deliver(engine, advanced))

    def _deliver(self, engine, advanced):
        if engine is not self._engine or not self.is_up:
            return
        for job, tokens in advanced.items():
            reply, end = self._served[job]
            if tokens > reply.tokens:
                reply.output(self._clock.now_s, tokens - reply.tokens)
            if tokens == job.ask.output_tokens:
                del self._served[job]
                end(Outcome.OK)
        self._step()

    def die(self, at_s, for_s):
        def stop():
            self.is_up = False
            for _, end in self._served.values():
                end(Outcome.TRUNCATED)

        self._clock.at(at_s, stop)
        self._clock.at(at_s + for_s, self._boot)

    def sample(self):
        at_s, engine = T0 + self._clock.now_s, self._engine
        if not self.is_up:
            return Sample(at_s, self.address, healthy=False, error="no connection")
        return Sample(
            at_s,
            self.address,
            healthy=True,
            process_started_s=self._started_s,
            running=len(engine.scheduler.running),
            waiting=len(engine.scheduler.waiting),
            kv_used_share=engine.scheduler.held_tokens / engine.kv_tokens,
            output_tokens_total=engine.counters["output_tokens"],
            requests_total=engine.counters["first_tokens"],
        )


class Cluster:
    """Two replicas behind nginx's rules, each scraped once a second."""

    def __init__(self, clock, fail_timeout_s=30):
        self._clock, self.samples = clock, []
        self.a, self.b = Replica(clock, "a:8000"), Replica(clock, "b:8000")
        self._replicas = {Peer(replica.address): replica for replica in (self.a, self.b)}
        self._upstreams = Upstreams(3, fail_timeout_s, list(self._replicas))
        clock.every(1, lambda: self.samples.extend((self.a.sample(), self.b.sample())))

    def serve(self, reply, prompt_tokens, output_tokens, end):
        tried, now_s = [], self._clock.now_s
        while (peer := self._upstreams.pick(tried, now_s)) and not self._replicas[peer].is_up:
            self._upstreams.release(peer, True, now_s)
            tried.append(peer)
        if peer is None:
            none_left = [UPSTREAM_NAME] * (len(tried) < len(self._replicas))
            reply.record.http_status = 502
            reply.record.attempts = ", ".join([peer.address for peer in tried] + none_left)
            return end(Outcome.HTTP_ERROR)

        def release(outcome):
            self._upstreams.release(peer, False, self._clock.now_s)
            end(outcome)

        reply.record.http_status, reply.record.backend = 200, peer.address
        return self._replicas[peer].serve(reply, prompt_tokens, output_tokens, release)
