from support.paths import CAPTURES
from telemetry.scrape.page import read_signals


def by_name(page):
    return {signal.name: value for signal, value in read_signals(page).items()}


def test_vllm_and_llama_cpp_share_one_vocabulary():
    page = (CAPTURES / "openai/vllm-metrics-busy.prom").read_text()
    values = by_name(page)
    names = (
        "running",
        "waiting",
        "output_tokens_total",
        "prefix_hits_total",
        "accepted_tokens_total",
        "requests_total",
    )
    assert [values[name] for name in names] == [11, 2, 596, 256, 82, 31]
    assert by_name(page.replace("vllm:kv_cache", "vllm:gpu_cache").replace("vllm:prefix", "vllm:gpu_prefix")) == values
    llama = by_name((CAPTURES / "openai/llamacpp-metrics-after.prom").read_text())
    assert llama == {"running": 0, "waiting": 0, "prompt_tokens_total": 525, "output_tokens_total": 292}


def test_sglangs_ranks_count_once_and_its_streamed_and_whole_replies_add_up():
    lines = [f'num_running_reqs{{model_name="m",tp_rank="{rank}"}} 7' for rank in range(4)]
    lines += [f'num_queue_reqs{{tp_rank="0",dp_rank="{rank}"}} 2' for rank in range(2)]
    lines += ['token_usage{dp_rank="0"} 0.2', 'token_usage{dp_rank="1"} 0.9', "prompt_tokens_total 1000"]
    lines += ['generation_tokens_total{is_streaming="true"} 300', 'generation_tokens_total{is_streaming="false"} 20']
    lines += ['cached_tokens_total{cache_source="device"} 400', 'cached_tokens_total{cache_source="host"} 100']
    expected = {"running": 7, "waiting": 4, "kv_used_share": 0.9, "output_tokens_total": 320}
    expected |= {"prompt_tokens_total": 1000, "prefix_queries_total": 1000, "prefix_hits_total": 500}
    for prefix in ("sglang:", "sglang_"):
        assert by_name("".join(f"{prefix}{line}\n" for line in lines)) == expected


def test_vllm_says_where_its_requests_time_went():
    page = (CAPTURES / "openai/vllm-metrics-busy.prom").read_text()
    written = {line.split("{")[0]: float(line.split()[-1]) for line in page.splitlines() if line.startswith("vllm:")}
    for phase in ("queue", "prefill", "decode"):
        assert by_name(page)[f"{phase}_s_total"] == written[f"vllm:request_{phase}_time_seconds_sum"] != 0
