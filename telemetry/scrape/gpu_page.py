"""GPUs and their processes, from the page of dcgm-exporter or nvidia_gpu_exporter."""

from collections import defaultdict
from collections.abc import Mapping

from telemetry.records import THROTTLE_NAMES, Batch, GpuProcess, GpuSample
from telemetry.scrape.gpu_meter import GpuMeter
from telemetry.scrape.page import Page, names_pattern

_DCGM = "DCGM_FI_DEV_"
_SMI = "nvidia_smi_"
_REASONS = (f"{_SMI}clocks_event_reasons_", f"{_SMI}clocks_throttle_reasons_")  # by newer drivers, and by older
_MIB = 2.0**20
# Each quantity, and its names with the scale from each one's unit to ours. The first that a GPU has is used.
# dcgm-exporter's names end in their unit since 4.9.
_QUANTITIES: dict[str, Mapping[str, float]] = {
    "clock_mhz": {f"{_DCGM}SM_CLOCK": 1, f"{_DCGM}SM_CLOCK_HERTZ": 1e-6, f"{_SMI}clocks_current_sm_clock_hz": 1e-6},
    "power_w": {f"{_DCGM}POWER_USAGE": 1, f"{_DCGM}BOARD_POWER_WATTS": 1, f"{_SMI}power_draw_watts": 1},
    "temperature_c": {f"{_DCGM}GPU_TEMP": 1, f"{_DCGM}GPU_TEMP_CELSIUS": 1, f"{_SMI}temperature_gpu": 1},
    "busy_share": {f"{_DCGM}GPU_UTIL": 0.01, f"{_DCGM}GPU_UTIL_RATIO": 1, f"{_SMI}utilization_gpu_ratio": 1},
    "memory_used_bytes": {f"{_DCGM}FB_USED": _MIB, f"{_DCGM}FB_USED_BYTES": 1, f"{_SMI}memory_used_bytes": 1},
    "memory_free_bytes": {f"{_DCGM}FB_FREE": _MIB, f"{_DCGM}FB_FREE_BYTES": 1},
    "memory_total_bytes": {f"{_DCGM}FB_TOTAL": _MIB, f"{_DCGM}FB_CAPACITY_BYTES": 1, f"{_SMI}memory_total_bytes": 1},
    "energy_total_j": {
        f"{_DCGM}TOTAL_ENERGY_CONSUMPTION": 1e-3,
        f"{_DCGM}GPU_ENERGY_JOULES_TOTAL": 1,
        f"{_SMI}energy_joules_total": 1,
    },
    "reasons": dict.fromkeys(
        (f"{_DCGM}CLOCKS_EVENT_REASONS", f"{_DCGM}CLOCK_THROTTLE_REASONS", *(f"{name}active" for name in _REASONS)), 1
    ),
    "index": {f"{_SMI}index": 1},
}
_FLAGS = {f"{prefix}{name}": flag for prefix in _REASONS for name, flag in THROTTLE_NAMES.items()}
_INFO = f"{_SMI}gpu_info"
_PROCESS = f"{_SMI}compute_app_info"
_PROCESS_MEMORY = f"{_SMI}compute_app_used_memory_bytes"
_OF_A_GPU = (*(name for names in _QUANTITIES.values() for name in names), *_FLAGS, _INFO)
GPU_NAMES = names_pattern((*_OF_A_GPU, _PROCESS, _PROCESS_MEMORY))
# DCGM writes a number just under the largest of its type for one that it lacks.
_BLANKS = (range(0x7FFFFFF0, 0x80000000), range(140737488355328, 140737488355344))
_LARGEST = 1e18


def gpus_in(page: Page, at_s: float, host: str, meter: GpuMeter) -> Batch:
    values: defaultdict[str, dict[str, float]] = defaultdict(dict)
    labels: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in _OF_A_GPU:
        for point in page.get(name, ()):
            if 0 <= point.value < _LARGEST and not any(int(point.value) in blank for blank in _BLANKS):
                values[_identity(point.labels)][name] = point.value
                labels[_identity(point.labels)] |= point.labels
    samples = {
        identity: _sample(values[identity], labels[identity], GpuSample(at_s, host, place), meter)
        for place, identity in enumerate(sorted(values))
    }
    memory = {
        (_identity(point.labels), point.labels.get("pid")): point.value for point in page.get(_PROCESS_MEMORY, ())
    }
    processes = []
    for process, _ in page.get(_PROCESS, ()):
        if (pid := _whole(process.get("pid"))) is not None:
            gpu, program = samples.get(_identity(process)), process.get("process_name", "")[:200] or None
            held_bytes = memory.get((_identity(process), process["pid"]))
            processes.append(GpuProcess(at_s, host, pid, program, gpu.gpu if gpu else None, held_bytes))
    return Batch(gpu_samples=list(samples.values()), gpu_processes=processes)


def _identity(labels: Mapping[str, str]) -> str:
    return labels.get("UUID") or labels.get("uuid") or labels.get("gpu", "")


def _whole(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 10 else None


def _sample(values: dict[str, float], labels: dict[str, str], sample: GpuSample, meter: GpuMeter) -> GpuSample:
    known = {
        quantity: round(values[name] * scale, 6)
        for quantity, names in _QUANTITIES.items()
        for name, scale in reversed(list(names.items()))
        if name in values
    }
    indexes = (_whole(labels.get("gpu") or labels.get("index")), _whole(f"{known.get('index', -1):.0f}"), sample.gpu)
    sample.gpu = next(index for index in indexes if index is not None)
    sample.name = (labels.get("modelName") or labels.get("name", ""))[:200] or None
    sample.clock_mhz, sample.power_w = known.get("clock_mhz"), known.get("power_w")
    sample.temperature_c, sample.busy_share = known.get("temperature_c"), known.get("busy_share")
    used_and_free_bytes = known.get("memory_used_bytes", 0) + known.get("memory_free_bytes", 0)
    total_bytes = known.get("memory_total_bytes") or used_and_free_bytes
    if total_bytes:  # some exporters write zeros for a GB10, which has no memory of its own
        sample.memory_used_bytes = known.get("memory_used_bytes")
        sample.memory_total_bytes = total_bytes if known.keys() & {"memory_total_bytes", "memory_free_bytes"} else None
    if "reasons" in known:
        sample.throttle_reasons = int(known["reasons"])
    elif values.keys() & _FLAGS.keys():
        sample.throttle_reasons = sum({flag for name, flag in _FLAGS.items() if values.get(name)})
    return meter.measure(sample, known.get("energy_total_j"))
