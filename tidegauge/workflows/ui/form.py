"""The web UI's form: its fields, and the Load that a filled-in one means.

Our page says with `intent` whether it means to start a run or to edit one. A script does not, and may leave fields out.
"""

import dataclasses
import math
import re
from typing import Any

import msgspec

from loadgen.scenario import BUILT_IN, load_scenario
from loadgen.target import shown_url
from telemetry.errors import BadInput, suggestion
from telemetry.units import parse_duration_s
from tidegauge.load import Load

Form = dict[str, str]
SIMULATORS = ("none", "gb10", "fpga")
LABELS = {
    "scenario": "Scenario",
    "host": "Host",
    "simulator": "Simulator",
    "user_count": "Number of users",
    "rate": "Rate",
    "spawn_rate": "Ramp up",
    "run_time": "Run time",
    "slo": "SLO",
    "run_name": "Run name",
    "replicas": "Replicas",
}
_FIELDS_OF_FLAGS = {
    "--target": "host",
    "--users": "user_count",
    "--rate": "rate",
    "--duration": "run_time",
    "--slo": "slo",
    "--name": "run_name",
    "--replica": "replicas",
}
_FLAG = re.compile(r"(?<![\w'-])--[a-z-]+")
_LARGEST = 1_000_000
_NO_TRACE: dict[str, Any] = {
    name: getattr(Load, name)
    for name in ("trace", "from_run", "speed", "copies", "trace_from", "trace_to", "loop", "max_pause")
}


class Field(msgspec.Struct):
    name: str
    label: str
    value: str
    help: str
    choices: list[str] | None = None


class UiSettings(msgspec.Struct):
    host: str
    port: int
    dashboard_port: int
    target: str
    fields: list[Field]


def _scenarios(base: Load) -> list[str]:
    """Files are named on the command line only: a locustfile is code."""
    return list(dict.fromkeys([base.scenario, *(name for name in BUILT_IN if name != "replay")]))


def _sets_own_load(base: Load) -> bool:
    return base.scenario == "replay" or bool(load_scenario(base.scenario)[0].stages)


def starting_users(base: Load) -> int | None:
    """One user, unless the flags, a trace or a scenario's stages set the load."""
    return base.users or (None if base.rate or _sets_own_load(base) else 1)


def form_fields(base: Load) -> list[Field]:
    """The most important first."""

    def field(name: str, value: object, help_text: str = "", choices: list[str] | None = None) -> Field:
        return Field(name, LABELS[name], str(value or ""), help_text, choices)

    users_help = "Each waits for its reply."
    if _sets_own_load(base):
        followed = "trace" if base.scenario == "replay" else "stages"
        users_help += f" Leave this and Rate empty to follow the {followed} of the file."
    simulator = field("simulator", "none", "Starts one, and uses it as the host.", list(SIMULATORS))
    return [
        field("host", shown_url(base.target), "A URL, such as http://gb10:8000, or a name from tidegauge.toml."),
        *([] if base.target else [simulator]),
        field("user_count", starting_users(base), users_help),
        field("rate", base.rate, "Arrivals a second, instead of users."),
        field("scenario", base.scenario, "", _scenarios(base)),
        field("run_time", base.duration, "Such as 20s, 3m or 1h20m. If empty, it has no time limit."),
        field("slo", ", ".join(base.slo), "Such as ttft.p95<500ms, errors<1%"),
        field("run_name", base.name),
        field("spawn_rate", "", "Users added a second. If empty, all start at once."),
        field("replicas", " ".join(map(shown_url, base.replica)), "Each one's own URL, to read its metrics."),
    ]


def load_from_form(base: Load, form: Form) -> Load:
    """`form` has every field."""
    if form["scenario"] not in _scenarios(base):
        raise BadInput(f"There is no scenario '{form['scenario']}'. {suggestion(form['scenario'], _scenarios(base))}")
    is_from_page, host, run_time = "intent" in form, form["host"].strip(), form["run_time"].strip()
    rate = number_in(form, "rate")
    # Locust's own API makes a script give some users, even where they mean nothing.
    has_users = not rate and (is_from_page or form["scenario"] != "replay" or base.users)
    users = number_in(form, "user_count") if has_users else None
    if users and users != int(users):
        raise BadInput("Number of users must be a whole number.")
    if run_time:
        parse_duration_s(run_time, LABELS["run_time"])
    return dataclasses.replace(
        base,
        scenario=form["scenario"],
        target=base.target if host in ("", shown_url(base.target)) else host,
        users=None if users is None else int(users),
        rate=rate,
        duration=run_time or (None if is_from_page else base.duration),
        replica=form["replicas"].replace(",", " ").split(),
        slo=[rule for part in re.split("[,;]", form["slo"]) if (rule := part.strip(" '\""))],
        name=form["run_name"].strip() or None,
        **({} if form["scenario"] == "replay" else _NO_TRACE),
    )


def number_in(form: Form, name: str) -> float | None:
    if not (text := form[name].strip()):
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= _LARGEST:
        raise BadInput(f"{LABELS[name]} must be a number above 0 and at most {_LARGEST:,}, not '{text[:20]}'.")
    return value


def in_form_words(message: str) -> str:
    """Rewords a message that was written for the command line, with the form's labels in place of flags."""
    message = re.sub(r"(?<=--users) N\b|(?<=--rate) R\b|, in quotes", "", message)
    message = _FLAG.sub(lambda flag: LABELS.get(_FIELDS_OF_FLAGS.get(flag[0], ""), flag[0]), message)
    if _FLAG.search(message):
        message += " Flags and variables are given to the 'tidegauge ui' command."
    return message
