"""A simulated GB10's GPU, as dcgm-exporter shows it. The figures are those that one owner reported."""

from dataclasses import dataclass

_BUSY_PERCENT = 96
_IDLE_W = 11.0
_CLOCK_MHZ = 2400
_BUSY_W = 92.5
_STUCK_CLOCK_MHZ = 799
_STUCK_BUSY_W = 19.5
_STUCK_SLOWER_BY = 2.0


@dataclass
class Gpu:
    is_stuck: bool = False  # at a low clock, with no reason flagged

    @property
    def slowed_by(self) -> float:
        return _STUCK_SLOWER_BY if self.is_stuck else 1

    def page(self, is_busy: bool) -> str:
        """Like the real one, it has no memory figure."""
        busy_w = _STUCK_BUSY_W if self.is_stuck else _BUSY_W
        values = {
            "SM_CLOCK": _STUCK_CLOCK_MHZ if self.is_stuck else _CLOCK_MHZ,
            "POWER_USAGE": busy_w if is_busy else _IDLE_W,
            "GPU_UTIL": _BUSY_PERCENT if is_busy else 0,
            "GPU_TEMP": 68 if is_busy and not self.is_stuck else 44,
            "CLOCKS_EVENT_REASONS": 0,
        }
        labels = 'gpu="0",UUID="GPU-simulated",modelName="NVIDIA GB10 (simulated)"'
        return "".join(f"DCGM_FI_DEV_{name}{{{labels}}} {value}\n" for name, value in values.items())
