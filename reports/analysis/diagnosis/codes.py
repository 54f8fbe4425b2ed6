"""What a post-mortem can find. `docs/postmortems.md` says when each is found."""

from enum import StrEnum


class FindingCode(StrEnum):
    BUFFERING = "buffering"
    BYPASS = "bypass"
    GENERATOR_LIMITED = "generator_limited"
    IMBALANCE = "imbalance"
    KV_PRESSURE = "kv_pressure"
    MEMORY_PRESSURE = "memory_pressure"
    MIXED_COUNTERS = "mixed_counters"
    OUTAGE = "outage"
    PAST_KNEE = "past_knee"
    PROXY_LAG = "proxy_lag"
    RESTART = "restart"
    RESTART_LOOP = "restart_loop"
    ROTATION = "rotation"
    SATURATION = "saturation"
