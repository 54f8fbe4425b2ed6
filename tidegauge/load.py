"""The settings of a load test. The command line, nightly files and Python callers all fill in this one type."""

from dataclasses import dataclass, field

DEFAULT_STORE = "tidegauge.duckdb"
Duration = str | float  # such as "30s", or seconds


@dataclass
class Load:
    """Each field is the flag of the same name."""

    scenario: str
    target: str
    users: int | None = None
    rate: float | None = None
    duration: Duration | None = None
    requests: int | None = None
    arrivals: str = "poisson"
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    warmup: Duration | None = None
    timeout: Duration | None = None
    max_time: Duration = "30m"
    grace: Duration | None = None
    seed: int | None = None
    slo: list[str] = field(default_factory=list)
    name: str | None = None
    tag: list[str] = field(default_factory=list)
    model: str | None = None
    header: list[str] = field(default_factory=list)
    extra_body: str | None = None
    ca_cert: str | None = None
    api_key_env: str | None = None
    backend_header: str | None = None
    tokenizer: str | None = None
    keep_text: bool = False
    replica: list[str] = field(default_factory=list)
    node: list[str] = field(default_factory=list)
    trace: str | None = None
    from_run: str | None = None
    speed: float = 1.0
    copies: int = 1
    trace_from: Duration | None = None
    trace_to: Duration | None = None
    loop: bool = False
    date_order: str | None = None
    workers: int = 1
    remote_workers: int = 0
    listen: str | None = None
    api: str | None = None
    no_stream: bool = False
    replica_key_env: str | None = None
    max_pause: Duration | None = None
    locust_option: list[str] = field(default_factory=list)
    gpu: list[str] = field(default_factory=list)
    model_map: list[str] = field(default_factory=list)
    no_reply_checks: bool = False
