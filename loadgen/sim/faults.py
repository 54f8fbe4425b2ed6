"""Faults on a schedule, written KIND[:REPLICA]@AT[+FOR]."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from telemetry.errors import BadInput, suggestion
from telemetry.units import parse_duration_s

# Each kind's usual length, in seconds.
FPGA_FAULTS = {"rotation": 25.0, "failed-rotation": 37.0, "dead-board": 12.0}
GB10_FAULTS = {
    "death": 300.0,
    "slow-start": 300.0,
    "restart-loop": 60.0,
    "low-memory": 60.0,
    "slow": 60.0,
    "stuck-clock": 60.0,
    "garble": 60.0,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    replica: int | None  # None: all of them
    at_s: float
    for_s: float


def parse_fault(text: str, kinds: Mapping[str, float], replicas: int = 0) -> Fault:
    form = re.fullmatch(r"([a-z-]+)(?::(\d{1,3}))?(?:@([^+]+))?(?:\+(.+))?", text.strip().lower())
    if form is None:
        raise BadInput(f"--fault '{text}': write it as KIND[:REPLICA]@AT[+FOR], such as {next(iter(kinds))}@10s+20s.")
    kind, replica, at, length = form.groups()
    if kind not in kinds:
        raise BadInput(f"--fault: there is no fault '{kind}'. {suggestion(kind, kinds)}")
    if replica and int(replica) >= replicas:
        raise BadInput(f"--fault '{text}': there is no replica {replica}. There are {replicas}, counted from 0.")
    at_s = parse_duration_s(at or 0, "--fault")
    for_s = parse_duration_s(length or kinds[kind], "--fault")
    return Fault(kind, int(replica) if replica else None, at_s, for_s)
