"""Simulated GB10 machines: vLLM-like replicas behind a proxy, with faults on a schedule."""

import asyncio
import functools
import time
from dataclasses import dataclass, field
from pathlib import Path

from loadgen.sim.addresses import Addresses
from loadgen.sim.engine import Engine
from loadgen.sim.faults import GB10_FAULTS, Fault, parse_fault
from loadgen.sim.logs import Logs
from loadgen.sim.proxy import Peer, Proxy, Upstreams
from loadgen.sim.replica import Replica
from telemetry.serving import Listener

_KV_TOKENS = (760_000, 1_080_000)  # replicas take these sizes of cache in turn
_LOOP_RESTARTS = 3
_SLOWED_BY = 4
_LOW_MEMORY_BYTES = 4 << 30


@dataclass
class Gb10Options:
    host: str = "127.0.0.1"
    port: int = 8000
    speed: float = 1.0
    replicas: int = 2
    max_sequences: int = 12
    kv_tokens: int | None = None
    context_tokens: int = 262_144
    tool_accuracy: float = 0.86
    max_fails: int = 3
    fail_timeout_s: float = 30
    faults: list[str] = field(default_factory=list)
    log_dir: Path | None = None


class Gb10Sim:
    def __init__(self, options: Gb10Options) -> None:
        self._faults = [parse_fault(text, GB10_FAULTS, options.replicas) for text in options.faults]
        self._logs = Logs(options.log_dir)
        self._upstreams = Upstreams(options.max_fails, options.fail_timeout_s)
        self._proxy = Proxy(self._upstreams, self._logs)
        self._replicas = []
        self.listeners = [Listener(self._proxy.app, options.host, options.port)]
        for index in range(options.replicas):
            engine = functools.partial(Engine, options.max_sequences, options.kv_tokens or _KV_TOKENS[index % 2])
            replica = Replica(engine, options.speed, options.context_tokens, options.tool_accuracy)
            self._replicas.append(replica)
            port = options.port + 1 + index if options.port else 0  # zero asks for any free port
            self.listeners.append(Listener(replica.app, options.host, port))

    def addresses(self) -> Addresses:
        proxy, *replicas = (f"http://{listener.address}" for listener in self.listeners)
        nodes = [f"{url}/node/metrics" for url in replicas]
        gpus = [f"{url}/gpu/metrics" for url in replicas]
        return Addresses(proxy, replicas, nodes, gpus)

    async def run(self) -> None:
        self._upstreams.peers = [Peer(listener.address) for listener in self.listeners[1:]]
        indexes = range(len(self._replicas))
        faults = [self._inject(f, index) for f in self._faults for index in indexes if f.replica in (None, index)]
        await asyncio.gather(*(replica.run() for replica in self._replicas), *faults)

    async def _inject(self, fault: Fault, index: int) -> None:
        await asyncio.sleep(fault.at_s)
        replica = self._replicas[index]
        if fault.kind == "low-memory":
            began_s, start_bytes = time.monotonic(), replica.available_bytes
            while replica.available_bytes > _LOW_MEMORY_BYTES:
                await asyncio.sleep(0.1)
                done = min(1.0, (time.monotonic() - began_s) / max(fault.for_s, 0.1))
                replica.available_bytes = round(start_bytes + (_LOW_MEMORY_BYTES - start_bytes) * done)
        elif fault.kind == "slow":
            replica.slowed_by = _SLOWED_BY
            await asyncio.sleep(fault.for_s)
            replica.slowed_by = 1
        elif fault.kind == "stuck-clock":
            replica.gpu.is_stuck = True
            await asyncio.sleep(fault.for_s)
            replica.gpu.is_stuck = False
        elif fault.kind == "garble":
            replica.is_garbling = True
            await asyncio.sleep(fault.for_s)
            replica.is_garbling = False
        elif fault.kind == "restart-loop":
            for _ in range(_LOOP_RESTARTS):
                self._log_unit("watchdog.service", "start")
                self._log_unit("old-model.service", "start")
                await self._restart(index, fault.for_s / _LOOP_RESTARTS / 2)
                await asyncio.sleep(fault.for_s / _LOOP_RESTARTS / 2)
        else:
            await self._restart(index, fault.for_s)

    async def _restart(self, index: int, start_s: float) -> None:
        """Like vLLM, it refuses connections until its model has loaded."""
        listener, unit = self.listeners[1 + index], f"vllm-{index}.service"
        self._log_unit(unit, "stop")
        await listener.drop()
        self._log_unit(unit, "start")
        await asyncio.sleep(start_s)
        self._replicas[index].boot()  # only now, since a connection that was just being accepted outlives the drop
        await listener.open()

    def _log_unit(self, unit: str, job: str) -> None:
        entry = {"__REALTIME_TIMESTAMP": str(time.time_ns() // 1000), "_HOSTNAME": "sim", "_PID": "1", "UNIT": unit}
        message = f"{'Started' if job == 'start' else 'Stopped'} {unit}."
        self._logs.write("journal.jsonl", entry | {"JOB_TYPE": job, "JOB_RESULT": "done", "MESSAGE": message})
