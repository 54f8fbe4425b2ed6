"""From a Load to a checked Plan. Everything that can be wrong with the input is found here, before any load."""

import dataclasses
import json
import math
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from loadgen.plan import Plan
from loadgen.scenario import Agent, Chat, Replay, Scenario, Traffic, load_scenario, stages_of
from loadgen.target import (
    DEFAULT_TIMEOUT_S,
    OtherModel,
    Target,
    parse_header,
    protocol_of,
    replica_key,
    shown_url,
    without_secrets,
)
from loadgen.traffic.arrivals import PATTERNS, Stage
from loadgen.traffic.lengths import LARGEST
from loadgen.traffic.prose import TextKind
from telemetry.errors import BadInput, suggestion
from telemetry.files.text import read_small
from telemetry.records import LoadModel, Run, RunSource, ServerProtocol
from telemetry.slo import Slo, parse_slo
from telemetry.units import parse_duration_s
from telemetry.wire.apis import api_named
from tidegauge.load import Duration, Load
from tidegauge.workflows.runs import new_run, parse_tags
from tidegauge.workflows.watched import Watched

GRACE_S = 15.0
_LAST_REQUESTS_GRACE_S = 30.0  # on top of --timeout: with --requests, the last ones have only just begun
# Runs are compared by their settings. Earlier releases lacked these, so they are stored only where they are used.
_STORED_IF_SET = (
    "api", "no_stream", "replica_key_env", "max_pause", "locust_option", "gpu", "model", "model_map", "no_reply_checks",
)  # fmt: skip
_RANGES = {
    "users": (1, 1_000_000),
    "rate": (1e-6, 1_000_000),
    "requests": (1, 10**12),
    "prompt_tokens": (1, LARGEST),
    "output_tokens": (1, LARGEST),
    "speed": (1e-6, 1e9),
    "copies": (1, 10_000),
    "workers": (0, 256),
    "remote_workers": (0, 4096),
    "seed": (0, 2**63 - 1),
}


@dataclass
class Planned:
    load: Load
    plan: Plan
    slos: list[Slo]
    warmup_s: float
    notes: list[str] = field(default_factory=list)
    recorded_models: dict[str, bool] = field(default_factory=dict)  # and whether each generates
    extra_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def watched(self) -> Watched:
        return Watched(self.load.replica, self.load.node, self.load.gpu)

    def new_run(self, source: RunSource) -> Run:
        plan, target = self.plan, self.plan.target
        settings = dataclasses.asdict(self.load) | {
            "target": shown_url(target.url),
            **self.watched.as_settings(),
            "header": list(target.headers),  # names only: a value may be a secret
            "extra_body": without_secrets(target.extra_body),
            "locust_option": without_secrets(dict(option.partition("=")[::2] for option in self.load.locust_option)),
            "seed": plan.seed,
            "load_model": plan.model.value,
            "duration_s": plan.duration_s,
            "warmup_s": self.warmup_s,
            "timeout_s": target.timeout_s,
            "grace_s": plan.grace_s,
            "stages": msgspec.to_builtins(plan.stages),
            "mix": [_described(traffic) for traffic in plan.scenario.mix],
            "context_tokens": target.context_tokens,
            "notes": self.notes,
            **self.extra_settings,
        }
        return new_run(
            source, self.load.name, self.load.tag, scenario=self.load.scenario, target=shown_url(target.url),
            protocol=target.protocol, model=target.model, simulated=target.simulated, seed=plan.seed,
            settings=_without_unset(settings), server=target.facts or None,
        )  # fmt: skip


def _without_unset(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value or key not in _STORED_IF_SET}


def _described(traffic: Any) -> dict[str, Any]:
    """Without prompt text."""
    fields: dict[str, Any] = _without_unset(msgspec.to_builtins(traffic))
    if traffic.text is TextKind.PROSE:  # the default is left out, so that a night keeps the key of its history
        del fields["text"]
    return fields | {key: len(fields[key]) for key in ("prompts", "tasks", "tools") if key in fields}


def plan_load(load: Load, open_ended: bool = False) -> Planned:
    """`open_ended` is for a ceiling or the web UI, which set the level and the end themselves."""
    check_ranges(load)
    parse_tags(load.tag)
    if load.arrivals not in PATTERNS:
        raise BadInput(f"--arrivals: there is no pattern '{load.arrivals}'. {suggestion(load.arrivals, PATTERNS)}")
    Watched(load.replica, load.node, load.gpu).check()
    replica_key(load.replica_key_env)  # raises if the variable is not set
    slos, target = list(map(parse_slo, load.slo)), plan_target(load)
    scenario, locustfile = load_scenario(load.scenario)
    scenario = _sized(scenario, load, target)
    _check_kinds(slos, scenario, target)
    if load.locust_option and not locustfile:
        raise BadInput("--locust-option is for a locustfile that defines options of its own.")
    model, stages = _load_model(load, scenario)
    duration_s = _positive_s(load.duration, "--duration")
    if duration_s is None and scenario.stages:
        duration_s = sum(stage.duration_s or 0 for stage in stages)
    ends_by_itself = load.scenario == "replay" and not load.loop
    if not (open_ended or duration_s or load.requests or ends_by_itself):
        raise BadInput("Say when to stop: give --duration (such as 30s) or --requests.")
    warmup_s = parse_duration_s(load.warmup or 0, "--warmup")
    if duration_s and warmup_s >= duration_s:
        raise BadInput("--warmup is part of --duration, so it must be shorter.")
    usual_grace_s = GRACE_S if duration_s or open_ended else target.timeout_s + _LAST_REQUESTS_GRACE_S
    plan = Plan(
        target=target,
        scenario=scenario,
        locustfile=locustfile,
        locustfile_name=str(Path(load.scenario).absolute()) if locustfile else "",
        locustfile_arguments=[f"--{option.lstrip('-')}" for option in load.locust_option],
        model=model,
        stages=stages,
        arrivals=load.arrivals,
        duration_s=duration_s,
        requests=load.requests,
        grace_s=usual_grace_s if load.grace is None else parse_duration_s(load.grace, "--grace"),
        seed=secrets.randbelow(10**6) if load.seed is None else load.seed,
        keep_text=load.keep_text,
        checks_replies=not load.no_reply_checks,
    )
    return Planned(load, plan, slos, warmup_s)


def check_ranges(load: Load) -> None:
    for name, (low, high) in _RANGES.items():
        if (value := getattr(load, name)) is not None and not low <= value <= high:
            least = "above 0" if 0 < low < 1 else f"at least {low}"
            raise BadInput(f"--{name.replace('_', '-')} is {value}. It must be {least} and at most {high:,.0f}.")
    if not load.workers + load.remote_workers:
        raise BadInput("--workers is 0. Give at least 1, or some --remote-workers.")


def plan_target(load: Load) -> Target:
    try:
        extra_body = msgspec.json.decode(load.extra_body or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        example = json.dumps({"temperature": 0})
        raise BadInput(f"--extra-body must be a JSON object, such as '{example}'.") from None
    target = Target(
        url=load.target.strip(),
        timeout_s=_positive_s(load.timeout, "--timeout") or DEFAULT_TIMEOUT_S[protocol_of(load.target)],
        max_time_s=_positive_s(load.max_time, "--max-time") or math.inf,
        model=load.model,
        headers=dict(map(parse_header, load.header)),
        extra_body=extra_body,
        ca_pem=read_small(Path(load.ca_cert)) if load.ca_cert else None,
        api_key_variable=load.api_key_env,
        backend_header=load.backend_header,
        api_name=load.api,
        stream=not load.no_stream,
    )
    target.sent_headers()  # raises if a variable is not set
    return target


def _positive_s(value: Duration | None, flag: str) -> float | None:
    if value is not None and not parse_duration_s(value, flag):
        raise BadInput(f"{flag} must be above zero.")
    return None if value is None else parse_duration_s(value, flag)


def _sized(scenario: Scenario, load: Load, target: Target) -> Scenario:
    is_replay = load.scenario == "replay"
    if is_replay != bool(load.trace or load.from_run) or (load.trace and load.from_run):
        raise BadInput("The replay scenario takes either --trace FILE or --from-run RUN, and no other scenario does.")
    steers_a_replay = load.loop or load.trace_from or load.trace_to or load.max_pause
    if not is_replay and (load.speed != 1 or load.copies != 1 or steers_a_replay):
        raise BadInput("--speed, --copies, --loop, --trace-from, --trace-to and --max-pause are for a replay.")
    sizes = {name: size for name in ("prompt_tokens", "output_tokens") if (size := getattr(load, name))}
    if sizes and (not scenario.mix or isinstance(scenario.mix[0], Replay)):
        raise BadInput("--prompt-tokens and --output-tokens do not apply: a trace or a locustfile sets its own sizes.")
    flags = {name: value for name in ("api", "no_stream") if (value := getattr(load, name))}
    mix = [msgspec.structs.replace(traffic, **sizes, **flags) for traffic in scenario.mix]
    for traffic in mix:
        _check_api(traffic, target)
    if not target.api_name and len(names := {traffic.api for traffic in mix}) == 1:
        target.api_name = names.pop()  # so that the start-up check speaks it too
    if load.model_map and not load.from_run:
        raise BadInput("--model-map is for a replay with --from-run. Give a [[mix]] its own model instead.")
    if models := [traffic.model for traffic in mix if traffic.model]:
        target.model = target.model or (models[0] if len(models) == len(mix) else None)
        target.other_models = {model: OtherModel() for model in models if model != target.model}
    return Scenario(mix=mix, stages=scenario.stages)


def _check_api(traffic: Traffic, target: Target) -> None:
    if target.protocol == ServerProtocol.FPGA:
        if isinstance(traffic, Agent):
            raise BadInput("The FPGA server has no tool calls. Use chat or synthetic, or an http:// target.")
        if traffic.model:
            raise BadInput("The FPGA server has one model at a time. Take `model` out of the scenario.")
        if traffic.api or traffic.no_stream:
            raise BadInput("--api and --no-stream are for http:// targets. The FPGA server has one protocol.")
        return
    api = api_named(traffic.api) if traffic.api else target.api
    if isinstance(traffic, Agent) and not api.supports_tools:
        raise BadInput(f"The {api.name} API has no tool calls. Use another --api, such as chat, or another scenario.")
    if isinstance(traffic, Chat) and not api.generates:
        raise BadInput(f"The {api.name} API holds no conversation. Use the synthetic scenario, or another --api.")


def _check_kinds(slos: list[Slo], scenario: Scenario, target: Target) -> None:
    """A trace and a locustfile name their own kinds, which only the run shows."""
    kinds = [kind for traffic in scenario.mix for kind in traffic.kinds(target.protocol)]
    for slo in slos:
        if kinds and slo.kind not in (None, *kinds):
            raise BadInput(f"--slo '{slo.text}': no request is of that kind. {suggestion(str(slo.kind), kinds)}")


def _load_model(load: Load, scenario: Scenario) -> tuple[LoadModel, list[Stage]]:
    if load.users and load.rate:
        raise BadInput("Give --users (closed load) or --rate (open load), not both.")
    if level := load.users or load.rate:
        scenario.stages = []
        return LoadModel.USERS if load.users else LoadModel.RATE, [Stage(level, level)]
    if scenario.stages:
        return stages_of(scenario, load.scenario)
    if load.scenario == "replay":
        return LoadModel.TRACE, []
    raise BadInput("Say how much load: give --users N (closed load) or --rate R (arrivals a second).")
