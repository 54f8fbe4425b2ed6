"""This machine's GPUs through NVML, and its memory, which on a GB10 is the GPU's too."""

import socket
from collections.abc import Callable
from typing import Any

import psutil
import pynvml

from telemetry.errors import CannotMeasure
from telemetry.records import Batch, GpuProcess, GpuSample, Sample
from telemetry.scrape.gpu_meter import GpuMeter
from telemetry.signals import HOST_BOOTED, MEMORY_AVAILABLE, MEMORY_TOTAL, SWAP_FREE, SWAP_TOTAL


def _if_reported(query: Callable[..., Any], *arguments: object) -> Any:
    """None for what this GPU or its driver does not report."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _process_name(pid: int) -> str | None:
    try:
        return str(psutil.Process(pid).name())  # never its command line, which may hold a key
    except psutil.Error:  # it has ended, or is in another container
        return None


class LocalGpus:
    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            self._handles = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        except pynvml.NVMLError as error:
            raise CannotMeasure(
                f"--gpu local: cannot reach NVIDIA's driver ({error}). Run this where nvidia-smi works, "
                "or give an exporter's URL instead."
            ) from None
        if not self._handles:
            raise CannotMeasure("--gpu local: NVIDIA's driver shows no GPU. Run this where nvidia-smi lists one.")
        self._host, self._meter = socket.gethostname(), GpuMeter()

    def read(self, at_s: float) -> Batch:
        batch = Batch(samples=[self._host_sample(at_s)], gpu_samples=[], gpu_processes=[])
        for index, handle in enumerate(self._handles):
            batch.gpu_samples.append(self._gpu_sample(at_s, index, handle))
            batch.gpu_processes += [
                GpuProcess(at_s, self._host, process.pid, _process_name(process.pid), index, process.usedGpuMemory)
                for process in _if_reported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
            ]
        return batch

    def _host_sample(self, at_s: float) -> Sample:
        sample, memory, swap = Sample(at_s, self._host), psutil.virtual_memory(), psutil.swap_memory()
        MEMORY_AVAILABLE.write(sample, memory.available)
        MEMORY_TOTAL.write(sample, memory.total)
        SWAP_FREE.write(sample, swap.free)
        SWAP_TOTAL.write(sample, swap.total)
        HOST_BOOTED.write(sample, psutil.boot_time())
        return sample

    def _gpu_sample(self, at_s: float, index: int, handle: object) -> GpuSample:
        use = _if_reported(pynvml.nvmlDeviceGetUtilizationRates, handle)
        # The first version of this call counts what the driver reserves as used, which nvidia-smi does not.
        memory = _if_reported(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        power_mw = _if_reported(pynvml.nvmlDeviceGetPowerUsage, handle)
        energy_mj = _if_reported(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        reasons = _if_reported(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:  # as drivers before 535 call it
            reasons = _if_reported(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        sample = GpuSample(
            at_s,
            self._host,
            index,
            name=_if_reported(pynvml.nvmlDeviceGetName, handle),
            clock_mhz=_if_reported(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            power_w=None if power_mw is None else power_mw / 1000,
            temperature_c=_if_reported(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            busy_share=use.gpu / 100 if use else None,
            throttle_reasons=reasons,
            memory_used_bytes=memory.used if memory else None,
            memory_total_bytes=memory.total if memory else None,
        )
        return self._meter.measure(sample, None if energy_mj is None else energy_mj / 1000)
