"""vLLM's, llama.cpp's and node_exporter's metric names, mapped to ours."""

import math
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

# The first name that a server has is used. Names are matched exactly: each counter has a `_created` twin.
_NAMES = {
    "running": ("vllm:num_requests_running", "llamacpp:requests_processing"),
    "waiting": ("vllm:num_requests_waiting", "llamacpp:requests_deferred"),
    "kv_used_share": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "llamacpp:kv_cache_usage_ratio"),
    "prompt_tokens_total": ("vllm:prompt_tokens_total", "llamacpp:prompt_tokens_total"),
    "output_tokens_total": ("vllm:generation_tokens_total", "llamacpp:tokens_predicted_total"),
    "prefix_queries_total": ("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"),
    "prefix_hits_total": ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"),
    "preemptions_total": ("vllm:num_preemptions_total",),
    "draft_tokens_total": ("vllm:spec_decode_num_draft_tokens_total",),
    "accepted_tokens_total": ("vllm:spec_decode_num_accepted_tokens_total",),
    # First tokens, because a request whose client left is counted there and not among the successes.
    "requests_total": ("vllm:time_to_first_token_seconds_count", "vllm:request_success_total"),
    "process_started_s": ("process_start_time_seconds",),
    "memory_available_bytes": ("node_memory_MemAvailable_bytes",),
    "memory_total_bytes": ("node_memory_MemTotal_bytes",),
}
# A vLLM page has some 600 lines and the parser is slow, so it sees only ours.
_WANTED = re.compile(rf"^(?:{'|'.join(name for names in _NAMES.values() for name in names)})[{{ \t].*", re.MULTILINE)


def read_metrics(page: str) -> dict[str, float]:
    """Series of one name, such as a server's engines, are summed; KV use takes the fullest."""
    series = defaultdict(list)
    for line in _WANTED.findall(page):
        try:
            for family in text_string_to_metric_families(line.strip()):
                series[family.samples[0].name].append(float(family.samples[0].value))
        except (ValueError, IndexError):
            continue
    values = {}
    for ours, theirs in _NAMES.items():
        if found := next((series[name] for name in theirs if series[name]), None):
            values[ours] = (max if ours in ("kv_used_share", "process_started_s") else sum)(found)
    return {name: value for name, value in values.items() if math.isfinite(value)}
