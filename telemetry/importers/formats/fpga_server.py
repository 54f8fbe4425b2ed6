"""The FPGA server's per-second log, and its rollups."""

from typing import Annotated

import msgspec

from telemetry.files.times import EARLIEST_S, LATEST_S
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.records import FpgaRollup, FpgaSample, LogRole, ServerProtocol


class _Line(msgspec.Struct):
    ts: Annotated[float, msgspec.Meta(ge=EARLIEST_S, lt=LATEST_S)]
    type: str


class _Lifetime(msgspec.Struct):
    p95: float | None
    n: int


class _Amplification(msgspec.Struct):
    inferences: int
    blits: int


class _Second(_Line):
    latency_ms: _Lifetime
    amplification: _Amplification
    connections: int | None = None
    active_users: int | None = None
    queue_depth: int | None = None
    occupancy_busy_frac: float | None = None
    slot_fill_frac: float | None = None
    agg_tok_s: float | None = None
    enters: int | None = None


def _parse(line: Line) -> FpgaSample | FpgaRollup | None:
    kind = msgspec.convert(line.fields, type=_Line, strict=False).type
    if kind == "rollup":
        return msgspec.convert(line.fields, type=FpgaRollup, strict=False)
    if kind != "telemetry":
        return None
    second = msgspec.convert(line.fields, type=_Second, strict=False)
    return FpgaSample(
        second.ts,
        "log",
        connections=second.connections,
        active_users=second.active_users,
        queue_depth=second.queue_depth,
        busy_share=second.occupancy_busy_frac,
        slot_fill_share=second.slot_fill_frac,
        tokens_per_s=second.agg_tok_s,
        inferences_total=second.amplification.inferences,
        answered_total=second.latency_ms.n,
        enters_total=second.enters,
        blits_total=second.amplification.blits,
        lifetime_p95_ms=second.latency_ms.p95,  # since the server started, so it says little of this second
    )


def _parser_for(line: Line, _: LogFile) -> LineParser | None:
    return _parse if line.fields.get("type") in ("telemetry", "rollup") else None


FORMAT = LogFormat(name="FPGA server log", role=LogRole.SERVER, parser_for=_parser_for, protocol=ServerProtocol.FPGA)
