"""A simulated GB10's GPU, as dcgm-exporter shows it. The figures are those that one owner reported."""

from dataclasses import dataclass

_BUSY_PERCENT, _IDLE_W = 96, 11.0
_CLOCK_MHZ, _BUSY_W = 2400, 92.5
_STUCK_CLOCK_MHZ, _STUCK_BUSY_W, _STUCK_SLOWER_BY = 799, 19.5, 2.0


@dataclass
class Gpu:
    is_stuck: bool = False  # at a low clock, with no reason flagged

    @property
    def slowed_by(self) -> float:
        return _STUCK_SLOWER_BY if self.is_stuck else 1

    def page(self, is_busy: bool) -> str:
        """Like the real one, it has no memory figure."""
        values = {
            "SM_CLOCK": _STUCK_CLOCK_MHZ if self.is_stuck else _CLOCK_MHZ,
            "POWER_USAGE": (_STUCK_BUSY_W if self.is_stuck else _BUSY_W) if is_busy else _IDLE_W,
            "GPU_UTIL": _BUSY_PERCENT * is_busy,
            "GPU_TEMP": 68 if is_busy and not self.is_stuck else 44,
            "CLOCKS_EVENT_REASONS": 0,
        }
        labels = 'gpu="0",UUID="GPU-simulated",modelName="NVIDIA GB10 (simulated)"'
        return "".join(f"DCGM_FI_DEV_{name}{{{labels}}} {value}\n" for name, value in values.items())
