"""Reads each replica directly, once a second. A failed reading is stored as a gap, never as zeros."""

import asyncio
import contextlib
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode, urlsplit

import aiohttp

from telemetry.errors import TidegaugeError
from telemetry.records import LOCAL_GPUS, Batch, Event, EventCode, Sample
from telemetry.scrape.counters import ProxyDetector
from telemetry.scrape.gpu_meter import GpuMeter
from telemetry.scrape.gpu_page import GPU_NAMES, gpus_in
from telemetry.scrape.health import HealthProbe
from telemetry.scrape.page import read_page, read_signals
from telemetry.scrape.server_facts import Facts, FactsWatch, read_facts
from telemetry.serving import SIMULATED_HEADER, read_body
from telemetry.signals import PROCESS_STARTED
from telemetry.units import UnixClock
from telemetry.wire.api import bearer_token
from telemetry.wire.fpga import stats_sample
from telemetry.wire.upstreams import UPSTREAM_HEADERS

INTERVAL_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(total=2.5)
_HEADERS = {"User-Agent": "tidegauge"}
_KEY_REFUSALS = ("HTTP 401", "HTTP 403")


def replica_name(url: str) -> str:
    """HOST:PORT, as nginx names an upstream, with any path before /metrics and any model."""
    parts, model = urlsplit(_root(url)), _routed_model(url)
    return parts.netloc + parts.path + (f"/{model}" if model else "")


def _routed_model(url: str) -> str | None:
    """llama.cpp's router has a page for each of its models."""
    return next(iter(parse_qs(urlsplit(url.strip()).query).get("model", ())), None)


def _metrics_url(url: str) -> str:
    """Without `autoload=false`, llama.cpp's router would load a model just to give its metrics."""
    model = _routed_model(url)
    return f"{_root(url)}/metrics" + (f"?{urlencode({'model': model, 'autoload': 'false'})}" if model else "")


def _root(url: str) -> str:
    return re.sub(r"(/v1|/metrics)?/*$", "", url.strip().split("?")[0])


async def _addresses(url: str) -> list[str]:
    """As a proxy would write them. It names an upstream by its IP address, even one that it was given by name."""
    parts = urlsplit(url.strip())
    port = parts.port or (443 if parts.scheme == "https" else 80)
    try:
        found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return sorted({f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}" for *_, (host, *_) in found})


async def replicas_facts(
    replicas: Sequence[str], tls: ssl.SSLContext | bool, key: str | None, model: str | None = None
) -> Facts:
    roots = {_root(url): bearer_token(key) if key else {} for url in replicas if not url.startswith("ws")}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls), headers=_HEADERS) as session:
        return await read_facts(session, roots, model)


class _Fetched(NamedTuple):
    text: str
    error: str | None
    names_upstream: bool = False  # in a header, as only a proxy does


@dataclass
class Scraper:
    replicas: Sequence[str]
    nodes: Sequence[str]
    write: Callable[[Batch], None]
    warn: Callable[[str], None]
    tls: ssl.SSLContext | bool = True
    key: str | None = None  # for the replicas
    gpus: Sequence[str] = ()
    simulated: bool = False
    _stopping: asyncio.Event = field(default_factory=asyncio.Event)
    _unix_clock: UnixClock = field(default_factory=UnixClock)
    _warned: set[str] = field(default_factory=set)
    _lost: int = 0  # batches that could not be written, and have not been noted

    async def run(self) -> None:
        # A new connection for every reading: through a proxy, a kept one could stick to one replica.
        connector = aiohttp.TCPConnector(force_close=True, ssl=self.tls, limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=_HEADERS) as session:
            urls = [url for url in self.replicas if not url.startswith("ws")]
            listeners = [asyncio.create_task(self._listen(session, url)) for url in self.replicas if url not in urls]
            polls = [self._poll(session, url, url in urls) for url in (*urls, *self.nodes)]
            polls += [self._poll_gpus(session, url) for url in dict.fromkeys(self.gpus)]
            await asyncio.gather(*polls, self._stopping.wait())
            for listener in listeners:
                listener.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await listener

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        loop = asyncio.new_event_loop()
        task = loop.create_task(self.run())
        thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),), daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(self._stopping.set)
            thread.join()
            loop.close()
        task.result()

    async def _poll(self, session: aiohttp.ClientSession, url: str, is_replica: bool) -> None:
        """It reads once more at the stop, since llama.cpp counts a reply's tokens only when the reply has ended."""
        detector = ProxyDetector()
        addresses: list[str] = []
        is_last = False
        headers = bearer_token(self.key) if self.key and is_replica else {}
        health = HealthProbe(session, f"{_root(url)}/health", headers)
        facts = FactsWatch(session, _root(url), headers)
        while not is_last:
            sample = Sample(self._unix_clock.now(), replica_name(url))
            is_last = self._stopping.is_set()
            page = await self._read_metrics(session, url, headers, sample)
            if is_replica:
                sample.healthy = await health.verdict(page.text, sample.error)
            batch = Batch(samples=[sample])
            if is_replica and not detector.is_proxy:
                batch.events += facts.observe(sample)
            if is_replica and not addresses and not sample.error:
                addresses = await _addresses(url)
                others = [address for address in addresses if address != sample.replica]
                batch.events += [
                    Event(sample.ts, "tidegauge", EventCode.REPLICA_ADDRESS, a, sample.replica) for a in others
                ]
            detector.observe(sample)
            if is_replica and (page.names_upstream or detector.is_proxy):
                text = f"{sample.replica} is a proxy, not one replica. Give each replica's own address instead."
                if self._warn_once(text):
                    batch.events.append(Event(sample.ts, "tidegauge", EventCode.PROXIED_SCRAPE, text, sample.replica))
            elif sample.error:
                needs_key = is_replica and sample.error in _KEY_REFUSALS
                advice = (
                    "Put its key in a variable, and name that with --replica-key-env" if needs_key else "Still trying"
                )
                self._warn_once(f"Cannot read the metrics of {sample.replica} ({sample.error}). {advice}.")
            self._keep(batch)
            is_last |= self._stopping.is_set() and sample.error is not None
            await self._next_second()
        await health.close()
        await facts.close()

    async def _poll_gpus(self, session: aiohttp.ClientSession, url: str) -> None:
        from telemetry.scrape.local_gpu import LocalGpus  # NVML's bindings are slow to import

        local = LocalGpus() if url == LOCAL_GPUS else None
        meter = GpuMeter()
        is_last = False
        while not is_last:
            at_s, is_last = self._unix_clock.now(), self._stopping.is_set()
            if local:  # a driver may block, and the replicas must still be read
                self._keep(await asyncio.to_thread(local.read, at_s))
            else:
                page = await self._get_page(session, url, {})
                batch = gpus_in(read_page(page.text, GPU_NAMES), at_s, replica_name(url), meter)
                if batch.gpu_samples:
                    self._keep(batch)
                else:
                    why = page.error or "it is not dcgm-exporter or nvidia_gpu_exporter"
                    self._warn_once(f"Cannot read the GPUs of {replica_name(url)} ({why}). Still trying.")
                    is_last |= self._stopping.is_set()
            await self._next_second()

    async def _next_second(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), INTERVAL_S - self._unix_clock.now() % INTERVAL_S)

    async def _read_metrics(
        self, session: aiohttp.ClientSession, url: str, headers: dict[str, str], sample: Sample
    ) -> _Fetched:
        """Fills in the sample."""
        page = await self._get_page(session, url, headers)
        values = read_signals(page.text)
        for signal, value in values.items():
            signal.write(sample, value)
        if not values.keys() - {PROCESS_STARTED}:
            sample.error = page.error or "no known metrics"
        return page

    async def _get_page(self, session: aiohttp.ClientSession, url: str, headers: dict[str, str]) -> _Fetched:
        try:
            async with session.get(
                _metrics_url(url), headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                body = await read_body(response) if response.status == 200 else b""
        except (aiohttp.ClientError, OSError) as error:
            return _Fetched("", "timeout" if isinstance(error, TimeoutError) else "no connection")
        self.simulated = self.simulated or SIMULATED_HEADER in response.headers
        return _Fetched(
            body.decode(errors="replace"),
            None if response.status == 200 else f"HTTP {response.status}",
            any(header in response.headers for header in UPSTREAM_HEADERS),
        )

    async def _listen(self, session: aiohttp.ClientSession, url: str) -> None:
        while True:
            try:
                async with session.ws_connect(url, heartbeat=20) as stats:
                    async for message in stats:
                        text = message.data if message.type == aiohttp.WSMsgType.TEXT else ""
                        self.simulated = self.simulated or '"simulated"' in text
                        if sample := stats_sample(text, self._unix_clock.now()):
                            self._keep(Batch(fpga_samples=[sample]))
            except (aiohttp.ClientError, OSError):
                self._warn_once(f"Cannot reach {replica_name(url)}. Still trying.")
            await asyncio.sleep(INTERVAL_S)

    def _keep(self, batch: Batch) -> None:
        if self._lost:
            text = f"{self._lost:,} readings were not recorded while the disk was full"
            batch.events.append(Event(time.time(), "tidegauge", EventCode.RECORDS_DROPPED, text))
        try:
            self.write(batch)
            self._lost = 0
        except TidegaugeError as error:
            self._lost += 1
            self._warn_once(str(error))

    def _warn_once(self, text: str) -> bool:
        if new := text not in self._warned:
            self._warned.add(text)
            self.warn(text)
        return new
