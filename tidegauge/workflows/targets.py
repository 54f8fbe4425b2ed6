"""Named targets, from `tidegauge.toml`. A flag that is given wins over the file."""

import os
from dataclasses import replace
from pathlib import Path

from loadgen.scenario import load_scenario
from loadgen.target import parse_header, parse_url
from telemetry.errors import BadInput, suggestion
from telemetry.files.config import Strict, read_toml
from telemetry.metrics import EXPECTED_TOOL
from telemetry.records import LOCAL_GPUS, OBSERVED, RunSource
from telemetry.slo import parse_slo
from telemetry.units import parse_duration_s
from telemetry.wire.apis import api_named
from tidegauge.load import Duration, Load

FILE_NAME = "tidegauge.toml"


class NamedTarget(Strict):
    """Apart from `url`, each key is the flag of the same name."""

    url: str
    replica: list[str] = []
    node: list[str] = []
    gpu: list[str] = []
    slo: list[str] = []
    header: list[str] = []
    model: str | None = None
    api: str | None = None
    api_key_env: str | None = None
    replica_key_env: str | None = None
    ca_cert: str | None = None
    duration: Duration = "1m"  # of a `run` that would otherwise have no end


class _File(Strict):
    targets: dict[str, NamedTarget] = {}


_FLAGS = tuple(name for name in NamedTarget.__struct_fields__ if name not in ("url", "duration"))
NAMED_KEYS = ("target", "duration", *_FLAGS)  # the fields of a Load that a name may fill


def named_targets(folder: Path = Path()) -> dict[str, NamedTarget]:
    return read_toml(folder / FILE_NAME, _File).targets if (folder / FILE_NAME).exists() else {}


def named_target(target: str | None, folder: Path = Path()) -> NamedTarget | None:
    """None for a URL, or for what was meant to be one. The file is read only when a name is given."""
    if not target or any(mark in target for mark in ":/@") or not (folder / FILE_NAME).exists():
        return None
    if (found := (known := named_targets(folder)).get(target)) is None:
        advice = suggestion(target, known) if known else "Add a [targets.NAME] table with a url."
        raise BadInput(f"--target: '{target}' is not a URL, and {folder / FILE_NAME} has no such target. {advice}")
    found.ca_cert = found.ca_cert and str(folder / found.ca_cert)
    try:
        _check(found)
    except BadInput as error:
        raise BadInput(f"{folder / FILE_NAME}, targets.{target}: {error}") from None
    return found


def _check(named: NamedTarget) -> None:
    parse_url(named.url, "url")
    for key in ("replica", "node", "gpu"):
        for url in getattr(named, key):
            if (key, url) != ("gpu", LOCAL_GPUS):
                parse_url(url, key)
    list(map(parse_slo, named.slo))
    list(map(parse_header, named.header))
    if named.api:
        api_named(named.api, "api")
    if not parse_duration_s(named.duration, "duration"):
        raise BadInput("duration must be above zero.")


def target_url(target: str, folder: Path = Path()) -> str:
    return found.url if (found := named_target(target, folder)) else target


def with_named_target(load: Load, source: RunSource, folder: Path = Path()) -> Load:
    if (named := named_target(load.target, folder)) is None:
        return load
    _check_files_and_variables(named, load, source, f"{folder / FILE_NAME}, targets.{load.target}")
    named.slo = [rule for rule in named.slo if _can_judge(source, rule)]
    filled = replace(load, target=named.url, **{key: getattr(named, key) for key in _FLAGS if not getattr(load, key)})
    if source is RunSource.RUN and not _has_end(load):
        filled.duration = named.duration
    return filled


def _check_files_and_variables(named: NamedTarget, load: Load, source: RunSource, place: str) -> None:
    """The files and variables that it names, unless a flag takes their place."""
    if named.ca_cert and not load.ca_cert and not Path(named.ca_cert).is_file():
        raise BadInput(f"{place}: ca_cert: there is no file {named.ca_cert}. Check the path.")
    for key in ("replica_key_env",) if source in OBSERVED else ("api_key_env", "replica_key_env"):
        if not getattr(load, key) and (variable := getattr(named, key)) and not os.environ.get(variable, "").strip():
            raise BadInput(f"{place}: {key}: the environment variable {variable[:40]} is not set.")


def _can_judge(source: RunSource, rule: str) -> bool:
    """One target serves every command, so each takes only the SLOs that it can judge."""
    slo = parse_slo(rule)
    if source is RunSource.CEILING:
        return slo.is_of_each_request
    if source is RunSource.WATCH:
        return slo.is_in_counters
    if source is RunSource.RECORD:
        return slo.metric is not EXPECTED_TOOL
    return source not in (RunSource.GRID, RunSource.CHECK)


def _has_end(load: Load) -> bool:
    if load.duration or load.requests or load.scenario == "replay":
        return True
    return not (load.users or load.rate) and bool(load_scenario(load.scenario)[0].stages)
