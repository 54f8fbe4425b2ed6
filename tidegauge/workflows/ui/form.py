"""The web UI's start form: its fields, and the Load that a filled-in one means."""

import dataclasses
import math
import re
from typing import Any

import msgspec

from loadgen.scenario import BUILT_IN
from loadgen.target import shown_url
from telemetry.errors import BadInput, suggestion
from telemetry.units import parse_duration_s
from tidegauge.load import Load

SIMULATORS = ("none", "gb10", "fpga")
_LARGEST = 1_000_000


class UiSettings(msgspec.Struct):
    host: str
    port: int
    dashboard_port: int
    target: str
    users: int
    fields: dict[str, dict[str, Any]]


def _scenarios(base: Load) -> list[str]:
    """Files are named on the command line only: a locustfile is code."""
    return list(dict.fromkeys([base.scenario, *(name for name in BUILT_IN if name != "replay")]))


def form_fields(base: Load) -> dict[str, dict[str, Any]]:
    def field(value: object, help_text: str, choices: list[str] | None = None) -> dict[str, Any]:
        return {"default_value": str(value or ""), "help_text": help_text, "choices": choices}

    return {
        "scenario": field(base.scenario, "", _scenarios(base)),
        **({} if base.target else {"simulator": field("none", "start one and use it as the host", list(SIMULATORS))}),
        "rate": field(base.rate, "arrivals a second, instead of users"),
        "replicas": field(" ".join(map(shown_url, base.replica)), "each one's own URL, to scrape"),
        "slo": field(", ".join(base.slo), "such as ttft.p95<500ms, errors<1%"),
        "run_name": field(base.name, ""),
    }


def load_from_form(base: Load, form: dict[str, str]) -> Load:
    """A field that a script leaves out keeps its value from the command line."""
    form = {name: field["default_value"] for name, field in form_fields(base).items()} | form
    if form["scenario"] not in _scenarios(base):
        raise BadInput(f"There is no scenario '{form['scenario']}'. {suggestion(form['scenario'], _scenarios(base))}")
    users = _number(form.get("user_count", ""), "Number of users")
    _number(form.get("spawn_rate", ""), "Ramp up")
    if not form["user_count"].strip().isdecimal():
        raise BadInput("Number of users must be a whole number.")
    if (run_time := form.get("run_time")) and not re.fullmatch(r"\d+|(\d+h)?(\d+m)?(\d+s)?", run_time):
        raise BadInput("Run time: write it like 20s, 3m or 1h20m.")
    rate = _number(form["rate"], "Rate") if form["rate"].strip() else None
    host = form.get("host", "").strip()
    on_own_clock = form["scenario"] == "replay" and not rate and not base.users
    return dataclasses.replace(
        base,
        scenario=form["scenario"],
        target=base.target if host in ("", shown_url(base.target)) else host,
        users=None if rate or on_own_clock else int(users),
        rate=rate,
        duration=parse_duration_s(run_time, "Run time") if run_time else base.duration,
        replica=form["replicas"].replace(",", " ").split(),
        slo=[rule for rule in re.split("[,;]", form["slo"]) if rule.strip()],
        name=form["run_name"].strip() or None,
        **({} if form["scenario"] == "replay" else _NO_TRACE),
    )


_NO_TRACE: dict[str, Any] = {
    name: getattr(Load, name)
    for name in ("trace", "from_run", "speed", "copies", "trace_from", "trace_to", "loop", "max_pause")
}


def _number(text: str, label: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= _LARGEST:
        raise BadInput(f"{label} must be a number above 0 and at most {_LARGEST:,}, not '{text[:20]}'.")
    return value
