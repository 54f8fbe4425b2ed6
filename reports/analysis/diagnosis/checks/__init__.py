"""What the servers' own readings and logs show. A finding here may be a cause, a symptom, or a risk by itself.

Each check yields findings, and for each of its codes says why it is ruled out or could not be checked.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from reports.analysis.diagnosis.checks import (
    backlog,
    buffering,
    bypass,
    config_change,
    drafts,
    failed_start,
    generator_limited,
    gpu_clock,
    imbalance,
    kv_pressure,
    lesser_flaws,
    memory_pressure,
    mixed_counters,
    past_knee,
    proxy_lag,
    restart,
    rotation,
)
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult


@dataclass(frozen=True)
class Check:
    run: Callable[[CheckContext], Iterable[CheckResult]]
    codes: tuple[FindingCode, ...]
    runs_on_fpga: bool = True  # False if it is about a GPU server, its host or its proxy


CHECKS = (
    Check(backlog.check, (FindingCode.SATURATION,)),
    Check(buffering.check, (FindingCode.BUFFERING,), runs_on_fpga=False),
    Check(bypass.check, (FindingCode.BYPASS,), runs_on_fpga=False),
    Check(config_change.check, (FindingCode.CONFIG_CHANGE,), runs_on_fpga=False),
    Check(drafts.check, (FindingCode.DRAFT_COLLAPSE,), runs_on_fpga=False),
    Check(failed_start.check, (FindingCode.FAILED_START,)),
    Check(generator_limited.check, (FindingCode.GENERATOR_LIMITED,)),
    Check(gpu_clock.check, (FindingCode.GPU_THROTTLED,), runs_on_fpga=False),
    Check(imbalance.check, (FindingCode.IMBALANCE,), runs_on_fpga=False),
    Check(kv_pressure.check, (FindingCode.KV_PRESSURE,), runs_on_fpga=False),
    Check(lesser_flaws.check, (FindingCode.BAD_REPLIES,)),
    Check(memory_pressure.check, (FindingCode.MEMORY_PRESSURE,), runs_on_fpga=False),
    Check(mixed_counters.check, (FindingCode.MIXED_COUNTERS,), runs_on_fpga=False),
    Check(past_knee.check, (FindingCode.PAST_KNEE,)),
    Check(proxy_lag.check, (FindingCode.PROXY_LAG,), runs_on_fpga=False),
    Check(restart.check, (FindingCode.RESTART, FindingCode.RESTART_LOOP)),
    Check(rotation.check, (FindingCode.ROTATION,)),
)
