"""One simulated vLLM process: its HTTP surface over an engine."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from aiohttp import web

from loadgen.sim.dialects import DEFAULT_LIMIT_TOKENS, DIALECTS, MODEL, Dialect, Embeddings, frame
from loadgen.sim.engine import BLOCK_TOKENS, Engine, ask_of, count_tokens
from loadgen.sim.gpu import Gpu
from loadgen.sim.model import garbled, render, write_script
from perfmodel.scheduler.base import Job, JobState
from telemetry.serving import SIMULATED_HEADER, SIMULATED_METRIC

HOST_MEMORY_BYTES = 128 << 30
_MOST_CATCH_UP_S = 0.05  # steps that ran late are made up for, but by no more than this
_COUNTERS = {  # each of vLLM's metrics, and the engine's counter behind it
    "prompt_tokens_total": "prompt_tokens",
    "generation_tokens_total": "output_tokens",
    "prefix_cache_queries_total": "prompt_tokens",
    "prefix_cache_hits_total": "cached_tokens",
    "num_preemptions_total": "preemptions",
    "spec_decode_num_drafts_total": "drafts",
    "spec_decode_num_draft_tokens_total": "draft_tokens",
    "spec_decode_num_accepted_tokens_total": "accepted",
    "time_to_first_token_seconds_count": "first_tokens",
    "request_queue_time_seconds_count": "finished",
    **{f"request_{phase}_time_seconds_sum": f"{phase}_us" for phase in ("queue", "prefill", "decode")},
}


def _refusal(status: int, message: str) -> web.Response:
    kind = "NotFoundError" if status == 404 else "BadRequestError"
    return web.json_response(
        {"error": {"message": message, "type": kind, "param": None, "code": status}}, status=status
    )


def _page(metrics: str) -> web.Response:
    return web.Response(text=f"{SIMULATED_METRIC} 1\n{metrics}", headers={SIMULATED_HEADER: "1"})


@dataclass
class _Progress:
    generated: asyncio.Queue[int] = field(default_factory=asyncio.Queue)
    tokens: int = 0  # the latest count that was put in the queue
    began_s: dict[str, float] = field(default_factory=lambda: {"queue": time.monotonic()})  # then prefill and decode


class Replica:
    def __init__(self, new_engine: Callable[[], Engine], speed: float, context: int, tool_accuracy: float) -> None:
        self._new_engine, self._speed, self._context, self._tool_accuracy = new_engine, speed, context, tool_accuracy
        self._random = Random(1)
        self._progress: dict[Job, _Progress] = {}
        self._work = asyncio.Event()
        self.slowed_by, self.is_garbling = 1.0, False
        self.gpu = Gpu()
        self.available_bytes = 22 << 30
        self.boot()
        self.app = web.Application(client_max_size=64 << 20)
        self.app.add_routes(
            [
                *(web.post(dialect.path, functools.partial(self._generate, dialect)) for dialect in DIALECTS),
                web.post("/tokenize", self._tokenize),
                web.get("/v1/models", self._models),
                web.get("/version", self._version),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/node/metrics", self._node_metrics),
                web.get("/gpu/metrics", self._gpu_metrics),
            ]
        )

    def boot(self) -> None:
        self._engine, self._started_s = self._new_engine(), time.time()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            due_s = time.monotonic()
            while self._engine.has_work:
                began_s = time.monotonic()
                step_s, generated = self._engine.step()
                scaled_step_s = step_s * self.slowed_by * self.gpu.slowed_by / self._speed
                due_s = max(due_s + scaled_step_s, began_s - _MOST_CATCH_UP_S)
                await asyncio.sleep(due_s - time.monotonic())
                for job, tokens in generated.items():
                    if progress := self._progress.get(job):
                        progress.began_s.setdefault("prefill", began_s)
                        if tokens > progress.tokens:
                            progress.began_s.setdefault("decode", time.monotonic())
                            progress.tokens = tokens
                            progress.generated.put_nowait(tokens)

    async def _generate(self, dialect: type[Dialect], request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
            chat = dialect.as_chat(body)
            prompt = dialect.prompt(chat)
            limit = int(chat.get("max_completion_tokens") or chat.get("max_tokens") or DEFAULT_LIMIT_TOKENS)
            if limit < 1 or count_tokens(prompt) + limit > self._context:
                return _refusal(400, f"This model's maximum context length is {self._context} tokens.")
            script = write_script(chat, limit, self._tool_accuracy, self._random)
            script = garbled(script, self._random) if self.is_garbling else script
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return _refusal(400, f"1 validation error: {error!r}")
        if body.get("model") not in (None, MODEL):
            return _refusal(404, f"The model `{body['model']}` does not exist.")
        engine = self._engine  # a restart replaces it while the request is open
        job = engine.add(ask_of(prompt, len(script.pieces)))
        if job.state is JobState.REFUSED:
            return _refusal(400, f"This model's maximum context length is {engine.kv_tokens} tokens.")
        reply = dialect(body, request.headers.get("X-Request-Id", str(id(job))), job, script)
        progress = self._progress[job] = _Progress()
        self._work.set()
        try:
            if body.get("stream") and dialect is not Embeddings:
                return await self._stream(request, reply)
            while await progress.generated.get() < job.ask.output_tokens:
                pass
            return web.json_response(reply.whole())
        finally:
            del self._progress[job]
            engine.remove(job)
            if progress.tokens == job.ask.output_tokens:
                engine.counters["finished"] += 1
                edges_s = itertools.pairwise([*progress.began_s.values(), time.monotonic()])
                for phase, (from_s, to_s) in zip(progress.began_s, edges_s, strict=True):
                    engine.counters[f"{phase}_us"] += round((to_s - from_s) * 1e6)

    async def _stream(self, request: web.Request, reply: Dialect) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            if opening := "".join(map(frame, reply.opening())):
                await response.write(opening.encode())
            sent = 0
            while sent < reply.job.ask.output_tokens:
                generated = await self._progress[reply.job].generated.get()
                await response.write("".join(map(frame, reply.events(sent, generated))).encode())
                sent = generated
            await response.write_eof("".join(map(frame, reply.closing())).encode())
        return response

    async def _tokenize(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            count = count_tokens(render(body["messages"], None) if "messages" in body else body["prompt"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return _refusal(400, f"1 validation error: {error!r}")
        return web.json_response({"count": count, "max_model_len": self._context, "tokens": list(range(count))})

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": self._context}
        return web.json_response({"object": "list", "data": [model]}, headers={SIMULATED_HEADER: "1"})

    async def _version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": "simulated"})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        engine, scheduler, labels = self._engine, self._engine.scheduler, f'engine="0",model_name="{MODEL}"'
        values: dict[str, float] = {
            name: engine.counters[key] / (1e6 if key.endswith("_us") else 1) for name, key in _COUNTERS.items()
        }
        values |= {"num_requests_running": len(scheduler.running), "num_requests_waiting": len(scheduler.waiting)}
        values["kv_cache_usage_perc"] = min(1.0, scheduler.held_tokens / engine.kv_tokens)
        lines = [f"vllm:{name}{{{labels}}} {float(value)}" for name, value in values.items()]
        lines.append(f'vllm:request_success_total{{{labels},finished_reason="stop"}} {engine.counters["finished"]}.0')
        cache = f'block_size="{BLOCK_TOKENS}",enable_prefix_caching="True",kv_cache_size_tokens="{engine.kv_tokens}"'
        lines.append(f"vllm:cache_config_info{{{cache}}} 1.0")
        lines.append(f"process_start_time_seconds {self._started_s}\n")
        return _page("\n".join(lines))

    async def _node_metrics(self, _: web.Request) -> web.Response:
        text = (
            f"node_memory_MemAvailable_bytes {self.available_bytes}\nnode_memory_MemTotal_bytes {HOST_MEMORY_BYTES}\n"
        )
        return _page(text)

    async def _gpu_metrics(self, _: web.Request) -> web.Response:
        return _page(self.gpu.page(is_busy=bool(self._progress)))
