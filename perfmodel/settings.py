"""What an operator can set on a server, and what follows from the model that it serves."""

from collections.abc import Sequence
from enum import StrEnum

import msgspec


class Server(StrEnum):
    """Whose rules of scheduling apply."""

    VLLM = "vllm"
    LLAMA_CPP = "llama.cpp"
    FPGA = "fpga"


class Routing(StrEnum):
    LEAST_CONN = "least_conn"
    ROUND_ROBIN = "round_robin"
    STICKY = "sticky"  # each visitor keeps to one replica


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    server: Server = Server.VLLM
    max_seqs: int = 256  # of each replica: vLLM's sequences, llama.cpp's slots, or the FPGA's batch
    token_budget: int = 2048  # of one step
    long_prefill_tokens: int = 0  # the most of one prompt that a step takes. 0 is no limit
    kv_tokens: int | None = None  # of each replica. None: it is not known, and is taken to be ample
    replicas: int = 1
    routing: Routing = Routing.LEAST_CONN
    context_tokens: int | None = None  # a longer prompt is refused
    prefix_cache: bool = True
    block_tokens: int = 16
    template_tokens: int = 0  # with which every prompt begins, so that they are always cached
    draft_tokens: int = 0  # that speculation adds to each step of a request
    tokens_per_step: float = 1.0  # that a request gains: one, and the drafts that are accepted


KEYS = ("max_seqs", "token_budget", "long_prefill_tokens", "kv_tokens", "replicas", "routing")  # that all JSON gives
# Each server's own defaults. vLLM's are those that a GB10 gets.
DEFAULTS = {
    Server.VLLM: Settings(),
    Server.LLAMA_CPP: Settings(server=Server.LLAMA_CPP, max_seqs=4, block_tokens=1),
    Server.FPGA: Settings(server=Server.FPGA, max_seqs=16, prefix_cache=False),
}


def as_written(settings: Settings, keys: Sequence[str]) -> list[str]:
    """Those settings as KEY=VALUE, in the form that --set takes."""
    written = []
    for key in keys:
        value = getattr(settings, key)
        if isinstance(value, bool):
            value = "on" if value else "off"
        written.append(f"{key}={value}")
    return written
