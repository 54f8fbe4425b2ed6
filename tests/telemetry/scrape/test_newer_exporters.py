"""Names and addresses that newer versions have brought."""

import time

from support.paths import CAPTURES
from support.servers import Handler, scripted
from telemetry.scrape.gpu_meter import GpuMeter
from telemetry.scrape.gpu_page import GPU_NAMES, gpus_in
from telemetry.scrape.page import read_page
from telemetry.scrape.scraper import Scraper

CASES = CAPTURES / "cases"


def test_dcgm_exporter_since_4_9():
    [gpu] = gpus_in(read_page((CASES / "dcgm-4.9.metrics").read_text(), GPU_NAMES), 0, "a", GpuMeter()).gpu_samples
    assert (gpu.clock_mhz, gpu.temperature_c, gpu.power_w, gpu.busy_share) == (2400, 61, 70.5, 0.96)
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes) == (1 << 30, 4 << 30)


def scraped(ending, pages):
    """The first reading, and every path that was asked for."""
    asked, batches = [], []

    class Noting(Handler):
        def do_GET(self):
            asked.append(self.path)
            super().do_GET()

    with scripted(**pages) as server:
        server.RequestHandlerClass = Noting
        with Scraper([server.url + ending], [], batches.append, lambda _: None).in_background():
            while not batches:
                time.sleep(0.02)
    return batches[0].samples[0], asked


def test_llama_cpps_router_is_asked_for_one_model_and_loads_none():
    page = (200, (CASES / "llama-cpp.metrics").read_bytes())
    sample, _ = scraped("/metrics?model=tiny&key=secret", {"/metrics?model=tiny&autoload=false": page})
    assert sample.replica.endswith("/tiny") and sample.prefix_hits_total / sample.prefix_queries_total == 0.75
    assert sample.accepted_tokens_total / sample.draft_tokens_total == 0.7


def test_a_gateways_health_is_never_asked():
    sample, asked = scraped("", {"/health": (200, b"{}")})
    assert sample.healthy is None and "/health" not in asked
