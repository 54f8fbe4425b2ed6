"""What a post-mortem can find, and why it sometimes cannot. `docs/postmortems.md` says when each is found."""

from collections.abc import Iterable
from enum import Enum, StrEnum, auto


class FindingCode(StrEnum):
    BAD_REPLIES = "bad_replies"
    BUFFERING = "buffering"
    BYPASS = "bypass"
    CACHE_LOSS = "cache_loss"
    COLD_START = "cold_start"
    CONFIG_CHANGE = "config_change"
    DRAFT_COLLAPSE = "draft_collapse"
    ERRORS = "errors"
    FAILED_START = "failed_start"
    GENERATOR_LIMITED = "generator_limited"
    GPU_CONTENTION = "gpu_contention"
    GPU_THROTTLED = "gpu_throttled"
    HEAVIER_REQUESTS = "heavier_requests"
    IMBALANCE = "imbalance"
    KV_PRESSURE = "kv_pressure"
    LONG_PREFILL = "long_prefill"
    LOST_CAPACITY = "lost_capacity"
    MEMORY_PRESSURE = "memory_pressure"
    MIXED_COUNTERS = "mixed_counters"
    NETWORK_DELAY = "network_delay"
    NOISY_CLIENT = "noisy_client"
    OUTAGE = "outage"
    PAST_KNEE = "past_knee"
    PROXY_LAG = "proxy_lag"
    RESTART = "restart"
    RESTART_LOOP = "restart_loop"
    ROTATION = "rotation"
    SATURATION = "saturation"
    SLOWDOWN = "slowdown"
    STALL = "stall"
    TRAFFIC_SURGE = "traffic_surge"
    UNEXPLAINED = "unexplained"


class HarmKind(StrEnum):
    """Worst first."""

    OUTAGE = "outage"
    ERRORS = "errors"
    STALL = "stall"
    SLOW = "slow"
    RISK = "risk"  # nobody was seen to suffer


def worst_kind(kinds: Iterable[HarmKind]) -> HarmKind:
    return min(kinds, key=list(HarmKind).index)


class Confidence(StrEnum):
    """Surest first."""

    CERTAIN = "certain"  # the cause itself is in the data
    LIKELY = "likely"  # it explains much of the delay, and far more than any rival
    POSSIBLE = "possible"  # it fits, but a rival explains nearly as much, or could not be checked


class Need(Enum):
    """The evidence that a check lacked."""

    ACCESS_LOG_FOR_OTHERS = auto()
    CACHED_TOKENS = auto()
    CHECKED_REPLIES = auto()
    CLEARER_SPAN = auto()
    CLIENTS = auto()
    CLOSER_REQUESTS = auto()
    COUNTERS_AND_BACKENDS = auto()
    DRAFT_COUNTS = auto()
    FIRST_TOKENS = auto()
    FPGA_LOG = auto()
    GPU_CLOCKS = auto()
    GPU_PROCESSES = auto()
    KV_READINGS = auto()
    LEVELS_OF_LOAD = auto()
    MATCHING_ADDRESSES = auto()
    MENDED_CHECK = auto()
    NODE_EXPORTER = auto()
    PROXY_LOGS = auto()
    READINGS = auto()
    READINGS_OR_BACKENDS = auto()
    READINGS_OR_JOURNAL = auto()
    RECOVERY_TIME = auto()
    REPLICAS_NAMED = auto()
    REQUESTS = auto()
    REQUESTS_BESIDES_HEALTH = auto()
    REQUESTS_OR_FPGA_LOG = auto()
    ROTATION_LOG = auto()
    SERVERS_FACTS = auto()
    SERVERS_LOG = auto()
    SIZES = auto()
    STREAMS = auto()
    TIMED_REQUESTS = auto()
    TIMED_REQUESTS_OR_GAUGES = auto()


class Reason(Enum):
    """Why a fault is ruled out."""

    NOT_SEEN = auto()
    OTHER_CAUSE = auto()
    OUTSIDE_THE_SPAN = auto()
    SMALL_SHARE = auto()


class Doubt(StrEnum):
    """Why a span with no incident is still not called quiet."""

    NO_REQUESTS = "no_requests"
    NO_TIMINGS = "no_timings"
    TOO_FEW_REQUESTS = "too_few_requests"
    ONE_CLIENT_SLOW = "one_client_slow"
    SLOW_SPELLS = "slow_spells"
    SCATTERED_FAILURES = "scattered_failures"
    FLAWED_REPLIES = "flawed_replies"
    CANARY_UNANSWERED = "canary_unanswered"
    REQUESTS_STILL_OPEN = "requests_still_open"
    REQUESTS_LEFT_HANGING = "requests_left_hanging"
    LONG_WAITS = "long_waits"
    SERVER_WENT_SILENT = "server_went_silent"
    GENERATOR_LIMITED = "generator_limited"
    RECORDS_MISSING = "records_missing"
    INTERRUPTED = "interrupted"
    CUT_BY_RECORDER = "cut_by_recorder"
    NOT_RECORDED = "not_recorded"
    ROWS_PRUNED = "rows_pruned"
    UNREAD_FAILURES = "unread_failures"
    HIDDEN_FAILURES = "hidden_failures"
    GPU_ERRORS = "gpu_errors"
    CHECK_CRASHED = "check_crashed"
