"""A simulated FPGA chat server. Latency comes only from its queue and the board's speed."""

import asyncio
import contextlib
import itertools
import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from loadgen.sim.addresses import Addresses
from loadgen.sim.faults import FPGA_FAULTS, Fault, parse_fault
from loadgen.sim.fpga_meter import Meter
from loadgen.sim.logs import Logs
from loadgen.traffic.prose import phrase
from perfmodel.scheduler.fpga import TICK_S, VisitorQueue, Work
from telemetry.serving import Listener
from telemetry.units import iso
from telemetry.wire.fpga import ECHO_CHARS

MODELS = ("kevin", "legit")
_RESTART_S = 1.5  # the last part of a rotation, in which the server refuses connections
_SETTLE_S = 3.0  # from the server's return until the rotation is logged as done
_STATS_FRAMES_PER_TURN = 50  # other tasks then get a turn, so that many clients delay no reply


@dataclass
class FpgaOptions:
    host: str = "127.0.0.1"
    port: int = 8090
    speed: float = 1.0
    reply_chars: int = 100
    chars_per_s: float = 21_300
    max_clients: int | None = None
    rollup_s: float = 60
    faults: list[str] = field(default_factory=list)
    log_dir: Path | None = None


class FpgaSim:
    def __init__(self, options: FpgaOptions) -> None:
        self._options = options
        self._faults = sorted((parse_fault(text, FPGA_FAULTS) for text in options.faults), key=lambda f: f.at_s)
        self._logs = Logs(options.log_dir)
        self._chars_per_s = options.chars_per_s * options.speed
        self._clients: dict[str, web.WebSocketResponse] = {}
        self._last_answered: dict[str, str] = {}
        self._board_up = self._serving = True
        self._rotations = 0
        self._work = asyncio.Event()
        self._boot()
        app = web.Application()
        app.router.add_get("/{path:.*}", self._visit)
        self.listeners = [Listener(app, options.host, options.port)]

    def addresses(self) -> Addresses:
        return Addresses(f"ws://{self.listeners[0].address}")

    async def run(self) -> None:
        await asyncio.gather(self._dispatch(), self._report(), self._break_on_schedule())

    def _boot(self) -> None:
        self._scheduler = VisitorQueue[str]()
        self._meter = Meter(time.time(), self._chars_per_s)
        self._numbers = itertools.count(1)

    async def _visit(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(heartbeat=20, max_msg_size=65_536, compress=False)
        if not socket.can_prepare(request):
            return web.Response(text="A simulated FPGA chat server.\n", status=200 if request.path == "/" else 404)
        if self._options.max_clients is not None and len(self._clients) >= self._options.max_clients:
            return web.Response(status=503, text="at capacity\n", headers={"Retry-After": "3"})
        await socket.prepare(request)
        client, scheduler = f"c{next(self._numbers)}", self._scheduler
        forwarded = request.headers.get("X-Forwarded-For", "").split(",")[0].strip()
        self._meter.visited_s[request.headers.get("CF-Connecting-IP") or forwarded or client] = time.time()
        self._clients[client] = socket
        try:
            await self._send(client, {"type": "hello", "client_id": client, "simulated": True})
            async for message in socket:
                if message.type == WSMsgType.TEXT and not self._take(client, message.data):
                    await socket.close(code=WSCloseCode.INTERNAL_ERROR)
        finally:
            if self._clients.get(client) is socket:
                del self._clients[client]
            self._last_answered.pop(client, None)
            scheduler.forget(client)
        return socket

    def _take(self, client: str, text: str) -> bool:
        """Handle one frame. Returns False for a frame on which the real server would crash the connection."""
        try:
            frame = json.loads(text)
        except (ValueError, RecursionError):
            return True
        try:
            kind, prompt = frame.get("type"), str(frame.get("prompt", ""))[:ECHO_CHARS]
            if kind in ("keystroke", "enter"):
                int(frame.get("seq", 0))
        except (AttributeError, TypeError, ValueError, OverflowError):
            return False
        if kind == "keystroke":
            self._meter.total["keystrokes"] += 1
            self._meter.typed_s[client] = time.time()
            self._scheduler.keystroke(client, prompt, time.monotonic())
        elif kind == "enter":
            blitted = bool(frame.get("blitted", prompt == self._last_answered.get(client)))
            self._meter.total.update(enters=1, blits=blitted)
            if not blitted:
                self._scheduler.enter(client, prompt, time.monotonic())
        self._work.set()
        return True

    async def _dispatch(self) -> None:
        """Like the real server, it takes a batch only on a tick, and only once the board has finished the last."""
        tick_s = time.monotonic()
        while True:
            if self._scheduler.is_idle:
                self._work.clear()
                await self._work.wait()
                tick_s += TICK_S * max(0, math.ceil((time.monotonic() - tick_s) / TICK_S))
            await _sleep_until(tick_s)
            free_s = tick_s
            if batch := self._scheduler.take_batch(time.monotonic()):
                self._meter.total["inferences"] += len(batch)
                free_s = await self._infer(batch, max(tick_s, *(work.ready_s for work in batch)))
            # The next tick follows the board's clock, so that our own sending takes nothing from its throughput.
            resume_s = max(free_s, time.monotonic() - TICK_S)
            tick_s += TICK_S * max(1, math.ceil((resume_s - tick_s) / TICK_S))

    async def _infer(self, batch: list[Work[str]], start_s: float) -> float:
        """Answer a batch, and return when the board is free again. Only an Enter that is alone is streamed."""
        streams = len(batch) == 1 and batch[0].is_enter
        if not self._board_up:
            if streams:
                await self._send(batch[0].client, {"type": "stream_end", "prompt": batch[0].prompt, "completion": ""})
            return start_s
        chars = self._options.reply_chars
        texts = [f" {phrase(work.prompt.lower()[-24:], chars)}"[: chars - 1] + "." for work in batch]
        service_s = len(batch) * chars / self._chars_per_s
        if streams:
            for index, char in enumerate(texts[0], 1):
                await _sleep_until(start_s + index / self._chars_per_s)
                await self._send(batch[0].client, {"type": "stream", "prompt": batch[0].prompt, "text": char})
        await _sleep_until(start_s + service_s)
        self._meter.total.update(busy_us=round(service_s * 1e6), batches=1, batched=len(batch))
        for work, text in zip(batch, texts, strict=True):
            self._meter.answered((time.monotonic() - work.ready_s) * 1000, len(text))
            if streams:
                kind, timing = "stream_end", {}
            else:
                kind = "authoritative" if work.is_enter else "speculation"
                timing = {"infer_ms": round(service_s * 1000, 2)}
            if work.client in self._clients:
                self._last_answered[work.client] = work.prompt
            await self._send(work.client, {"type": kind, "prompt": work.prompt, "completion": text, **timing})
        return start_s + service_s

    async def _send(self, client: str, frame: dict[str, Any] | str) -> None:
        if (socket := self._clients.get(client)) is not None:
            with contextlib.suppress(ConnectionError):
                await socket.send_str(frame if isinstance(frame, str) else json.dumps(frame))

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(1)
            if not self._serving:
                continue
            now_s, count = time.time(), len(self._clients)
            depth = self._scheduler.queue_depth(time.monotonic())
            line, stats = self._meter.tick(now_s, count, depth, self._scheduler.dropped)
            self._logs.write("telemetry.jsonl", line | {"simulated": True})
            if rollup := self._meter.rollup(now_s, self._options.rollup_s, count):
                self._logs.write("telemetry.rollup.jsonl", rollup | {"simulated": True})
            model = MODELS[self._rotations % 2]
            about = {"model": model, "model_label": model.title(), "rotating": bool(self._rotations), "switch_in": None}
            frame = json.dumps({"type": "stats", **about, **stats})
            for number, client in enumerate(list(self._clients), 1):
                await self._send(client, frame)
                if number % _STATS_FRAMES_PER_TURN == 0:
                    await asyncio.sleep(0)

    async def _break_on_schedule(self) -> None:
        began_s = time.monotonic()
        for fault in self._faults:
            await _sleep_until(began_s + fault.at_s)
            self._board_up = False
            if fault.kind == "dead-board":
                await asyncio.sleep(fault.for_s)
            else:
                await self._rotate(fault)
            self._board_up = fault.kind != "failed-rotation"

    async def _rotate(self, fault: Fault) -> None:
        model, works = MODELS[(self._rotations + 1) % 2], fault.kind == "rotation"
        self._log_rotation(event="switch_start", model=model, cycle=self._rotations + 1)
        await asyncio.sleep(max(0, fault.for_s - _RESTART_S))
        self._serving = False
        await self.listeners[0].drop()
        await asyncio.sleep(min(_RESTART_S, fault.for_s))
        self._boot()
        self._serving, self._board_up = True, works
        await self.listeners[0].open()
        await asyncio.sleep(_SETTLE_S)
        self._rotations += 1
        health = "health_rc=0 probe=OK ' a time.'" if works else "health_rc=3 probe=ERR ConnectionRefusedError(111)"
        polls = max(1, round(fault.for_s / 2)) if works else 30
        activate = f"ACTIVATE model={model} fclk=166.7e6 ready_s={polls} {health}"
        self._log_rotation(event="switch_done", model=model, activate=activate)

    def _log_rotation(self, **fields: object) -> None:
        now_s = time.time()
        self._logs.write("rotation.jsonl", {"ts": f"{iso(now_s)[:23]}Z", "epoch": int(now_s), **fields})


async def _sleep_until(deadline_s: float) -> None:
    if (left_s := deadline_s - time.monotonic()) > 0:
        await asyncio.sleep(left_s)
