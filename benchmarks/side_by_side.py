"""tidegauge, four peers and wrk against the metronome: `python side_by_side.py FOLDER [TOOL...]`.

The peers are installed into throw-away environments under FOLDER (several GB). It needs cc, wrk, and Python 3.12
as `python3.12` or in PEER_PYTHON.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from rig import TOKENS, Tool, measure, tidegauge, wrk

SECONDS = 20
PEERS = {"aiperf": "0.13.0", "inference-perf": "0.7.0", "genai-bench": "0.0.5", "guidellm": "0.8.1"}
HOME = Path(sys.argv[1]).absolute()
TOKENIZER = HOME / "gpt2"


def installed(name: str) -> str:
    folder = HOME / name
    if not (folder / "bin" / name).exists():
        subprocess.run([os.environ.get("PEER_PYTHON", "python3.12"), "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", f"{name}=={PEERS[name]}"], check=True)
    if not TOKENIZER.exists():
        save = (
            "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
        )
        subprocess.run([folder / "bin/python", "-c", save, "openai-community/gpt2", TOKENIZER], check=True)
    return str(folder / "bin" / name)


def read(folder: Path, pattern: str) -> dict:
    return json.loads(next(folder.rglob(pattern)).read_text())


def aiperf() -> Tool:
    def command(url, rate, seconds, folder):
        flags = f"""profile --model metronome --tokenizer {TOKENIZER} --url {url} --endpoint-type chat --streaming
            --request-rate {rate} --arrival-pattern constant --benchmark-duration {seconds} --isl 32 --osl {TOKENS}
            --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none"""
        return [installed("aiperf"), *flags.split()]

    def ttft_ms(folder):
        ttft = read(folder, "profile_export_aiperf.json")["time_to_first_token"]
        return ttft["p50"], ttft["p99"]

    return Tool(command, ttft_ms)


def inference_perf() -> Tool:
    def command(url, rate, seconds, folder):
        config = {
            "load": {
                "type": "constant",
                "stages": [{"rate": rate, "duration": seconds}],
                "worker_max_concurrency": 2000,
            },
            "api": {"type": "chat", "streaming": True},
            "data": {"type": "mock"},
            "server": {"type": "vllm", "model_name": "metronome", "base_url": url},
            "tokenizer": {"pretrained_model_name_or_path": str(TOKENIZER)},
        }
        (folder / "config.yml").write_text(json.dumps(config))
        return [installed("inference-perf"), "-c", "config.yml"]

    def ttft_ms(folder):
        ttft = read(folder, "summary_lifecycle_metrics.json")["successes"]["latency"]["time_to_first_token"]
        return ttft["median"] * 1000, ttft["p99"] * 1000

    return Tool(command, ttft_ms)


def genai_bench() -> Tool:
    def command(url, rate, seconds, folder):
        flags = f"""benchmark --api-backend openai --api-base {url} --api-key x --api-model-name metronome
            --task text-to-text --model-tokenizer {TOKENIZER} --num-concurrency {round(rate * 2.08)} --spawn-rate {rate}
            --traffic-scenario D(32,{TOKENS}) --max-time-per-run 1 --max-requests-per-run {rate * seconds}"""
        return [installed("genai-bench"), *flags.split()]

    def ttft_ms(folder):
        ttft = read(folder, "D32*.json")["aggregated_metrics"]["stats"]["ttft"]
        return ttft["p50"] * 1000, ttft["p99"] * 1000

    return Tool(command, ttft_ms)


def guidellm() -> Tool:
    def command(url, rate, seconds, folder):
        flags = f"""run --backend kind=openai_http,target={url},model=metronome --profile kind=constant,rate={rate}
            --constraint kind=max_duration,seconds={seconds} --tokenizer kind=hf_auto,model={TOKENIZER}
            --data kind=synthetic_text,prompt_tokens=32,output_tokens={TOKENS} --output kind=json,path=out.json"""
        return [installed("guidellm"), *flags.split()]

    def ttft_ms(folder):
        ttft = read(folder, "out.json")["benchmarks"][0]["metrics"]["time_to_first_token_ms"]["successful"]
        return ttft["percentiles"]["p50"], ttft["percentiles"]["p99"]

    return Tool(command, ttft_ms)


TOOLS = {"tidegauge": tidegauge, "aiperf": aiperf, "inference-perf": inference_perf}
TOOLS |= {"genai-bench": genai_bench, "guidellm": guidellm, "wrk": wrk}

print(
    "| Asked | Tool | Sent | TTFT error p50 | p99 | CPU per token | Memory | First request after |\n" + "|---" * 8 + "|"
)
for name in PEERS.keys() & (sys.argv[2:] or PEERS):
    installed(name)
for rate in (25, 250):
    for name in sys.argv[2:] or TOOLS:
        try:
            m = measure(TOOLS[name](), rate, SECONDS)
        except (RuntimeError, StopIteration, KeyError) as error:
            print(f"| {rate}/s | {name} | failed: {error!r} |", flush=True)
            continue
        errors = " | ".join("" if ms is None else f"{ms:,.2f} ms" for ms in (m.error_p50_ms, m.error_p99_ms))
        cost = f"{m.cpu_us_per_token:.0f} µs | {m.memory_mib:,.0f} MiB | {m.launch_s:.1f} s"
        print(f"| {rate}/s | {name} | {m.sent_per_s:.1f}/s | {errors} | {cost} |", flush=True)
