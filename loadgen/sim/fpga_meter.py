"""The FPGA server's counters, as its `stats` frames, per-second log and rollups show them."""

from collections import Counter
from random import Random
from typing import Any

from perfmodel.scheduler.fpga import BATCH

_SAMPLE_SIZE = 2048  # of a reservoir sample of all the latencies since the server started
_ACTIVE_S = 5  # how long a typist goes on being counted as active
_VISITOR_S = 1800  # how long a visitor goes on being counted


def _percentiles(values: list[float]) -> dict[str, float | None]:
    ordered = sorted(values)
    return {f"p{p}": ordered[round(p / 100 * (len(ordered) - 1))] if ordered else None for p in (50, 95, 99)}


class Meter:
    """Lasts as long as the server's process. Times are Unix seconds."""

    def __init__(self, now_s: float, chars_per_s: float) -> None:
        self.total: Counter[str] = Counter()
        self.typed_s: dict[str, float] = {}
        self.visited_s: dict[str, float] = {}
        self._chars_per_s = chars_per_s
        self._started_s = self._ticked_s = self._rolled_s = now_s
        self._at_tick: Counter[str] = Counter()
        self._at_rollup: Counter[str] = Counter()
        self._random = Random(0)
        self._sample_ms: list[float] = []
        self._window_ms: list[float] = []
        self._peak_active = self._window_peak_active = 0
        self._peak_tok_s = 0.0

    def answered(self, latency_ms: float, tokens: int) -> None:
        self.total.update(answered=1, tokens=tokens)
        self._window_ms.append(latency_ms)
        if len(self._sample_ms) < _SAMPLE_SIZE:
            self._sample_ms.append(latency_ms)
        elif (slot := self._random.randrange(self.total["answered"])) < _SAMPLE_SIZE:
            self._sample_ms[slot] = latency_ms

    def tick(self, now_s: float, connections: int, queue_depth: int, dropped: int) -> tuple[dict[str, Any], ...]:
        """The log line and the figures of the `stats` frame."""
        total, span_s = self.total, now_s - self._ticked_s
        recent = total - self._at_tick
        self._at_tick, self._ticked_s = total.copy(), now_s
        self.typed_s = {client: at_s for client, at_s in self.typed_s.items() if now_s - at_s < _ACTIVE_S}
        self.visited_s = {key: at_s for key, at_s in self.visited_s.items() if now_s - at_s < _VISITOR_S}
        active, tok_s = len(self.typed_s), round(recent["tokens"] / span_s, 1)
        self._peak_active, self._peak_tok_s = max(self._peak_active, active), max(self._peak_tok_s, tok_s)
        self._window_peak_active = max(self._window_peak_active, active)
        busy = round(min(1.0, recent["busy_us"] / 1e6 / span_s), 4)
        fill = round(recent["batched"] / BATCH / recent["batches"], 4) if recent["batches"] else 0.0
        ratio = round(total["keystrokes"] / total["inferences"], 2) if total["inferences"] else None
        ready = round(total["blits"] / total["enters"], 4) if total["enters"] else None
        line = {
            "type": "telemetry", "ts": now_s, "active_users": active, "peak_active": self._peak_active,
            "agg_tok_s": tok_s, "latency_ms": _percentiles(self._sample_ms) | {"n": total["answered"]},
            "queue_depth": queue_depth, "fabric_occupancy": round(busy * fill, 4), "occupancy_busy_frac": busy,
            "slot_fill_frac": fill,
            "amplification": {key: total[key] for key in ("keystrokes", "inferences", "blits")} | {"ratio": ratio},
            "ready_at_enter": ready, "enters": total["enters"], "power_w": None, "temp_c": None,
            "connections": connections, "dropped_keystrokes": dropped,
        }  # fmt: skip
        uptime_s = now_s - self._started_s
        stats = {
            "live_users": active, "peak_users": self._peak_active, "users_30m": len(self.visited_s),
            "fabric_tok_s": self._chars_per_s, "trip_tok_s": self._chars_per_s, "agg_tok_s": tok_s,
            "peak_tok_s": self._peak_tok_s, "avg_tok_s": round(total["tokens"] / uptime_s, 1), "duty_cycle": busy,
            "requests": total["inferences"], "amp_ratio": ratio or 0.0, "total_tokens": total["tokens"],
            "ready_at_enter": ready or 0.0, "uptime_s": round(uptime_s, 1),
        }  # fmt: skip
        return line, stats

    def rollup(self, now_s: float, every_s: float, connections: int) -> dict[str, Any] | None:
        if (window_s := now_s - self._rolled_s) < every_s:
            return None
        counts = self.total - self._at_rollup
        line = {
            "type": "rollup", "ts": now_s, "window_s": round(window_s, 1), "requests": counts["inferences"],
            **{key: counts[key] for key in ("enters", "keystrokes", "blits", "tokens")},
            "req_per_min": round(counts["inferences"] * 60 / window_s, 1),
            "tok_s": round(counts["tokens"] / window_s, 1),
            **{f"lat_{name}": value and round(value, 1) for name, value in _percentiles(self._window_ms).items()},
            "lat_n": len(self._window_ms), "peak_concurrent": self._window_peak_active,
            "visitors_30m": len(self.visited_s), "connections": connections,
        }  # fmt: skip
        self._at_rollup, self._rolled_s = self.total.copy(), now_s
        self._window_ms, self._window_peak_active = [], 0
        return line
