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
