import pytest

from support.servers import scripted
from telemetry.records import GpuProcess, GpuSample, Throttle
from telemetry.scrape.gpu_meter import GpuMeter
from telemetry.scrape.gpu_page import GPU_NAMES, gpus_in
from telemetry.scrape.page import read_page

MIB = 2**20


def dcgm(gpu=0, **values):
    labels = f'gpu="{gpu}",UUID="GPU-{9 - gpu}",modelName="NVIDIA H100"'
    return "".join(f"DCGM_FI_DEV_{name}{{{labels}}} {value}\n" for name, value in values.items())


def smi(**values):
    return "".join(f'nvidia_smi_{name}{{uuid="abc"}} {value}\n' for name, value in values.items())


def read(text, at_s=0, meter=None):
    return gpus_in(read_page(text, GPU_NAMES), at_s, "box", meter or GpuMeter())


def test_both_exporters_give_the_same_reading():
    expected = GpuSample(0, "box", 3, "NVIDIA H100", 1755, 310.5, 61, 0.97, Throttle.POWER_CAP, 1000 * MIB, 4000 * MIB)
    by_dcgm = dcgm(3, SM_CLOCK=1755, POWER_USAGE=310.5, GPU_TEMP=61, GPU_UTIL=97, FB_USED=1000, FB_FREE=3000)
    by_smi = smi(index=3, clocks_current_sm_clock_hz=1.755e9, power_draw_watts=310.5, temperature_gpu=61)
    by_smi += smi(utilization_gpu_ratio=0.97, memory_used_bytes=1000 * MIB, memory_total_bytes=4000 * MIB)
    by_smi += 'nvidia_smi_gpu_info{uuid="abc",name="NVIDIA H100"} 1\n'
    pages = [by_dcgm + dcgm(3, **{mask: 4}) for mask in ("CLOCKS_EVENT_REASONS", "CLOCK_THROTTLE_REASONS")]
    pages += [by_smi + smi(clocks_event_reasons_active=4)]
    pages += [by_smi + smi(clocks_throttle_reasons_sw_power_cap=1, clocks_throttle_reasons_hw_slowdown=0)]
    assert [read(page).gpu_samples for page in pages] == [[expected]] * 4


def test_each_gpu_keeps_its_own_index():
    samples = read(dcgm(0, SM_CLOCK=800) + dcgm(1, SM_CLOCK=1900)).gpu_samples
    assert {sample.gpu: sample.clock_mhz for sample in samples} == {0: 800, 1: 1900}


@pytest.mark.parametrize("blank", [9223372036854775794, 2147483634, 140737488355330.0, "NaN", "+Inf", -1])
def test_a_stand_in_for_no_value_is_unknown(blank):
    (sample,) = read(dcgm(SM_CLOCK=2400, GPU_TEMP=blank, POWER_USAGE=blank)).gpu_samples
    assert (sample.clock_mhz, sample.temperature_c, sample.power_w) == (2400, None, None)


@pytest.mark.parametrize("memory", [{}, {"FB_USED": 0, "FB_FREE": 0}])
def test_a_gb10s_memory_and_unread_flags_are_unknown(memory):
    (sample,) = read(dcgm(SM_CLOCK=2400, **memory)).gpu_samples
    assert (sample.memory_used_bytes, sample.memory_total_bytes, sample.throttle_reasons) == (None, None, None)


def test_processes_are_on_their_gpu():
    labels = '{uuid="abc",pid="42",process_name="python3"}'
    page = smi(index=1) + f"nvidia_smi_compute_app_info{labels} 1\nnvidia_smi_compute_app_used_memory_bytes{labels} 5\n"
    assert read(page).gpu_processes == [GpuProcess(0, "box", 42, "python3", 1, 5)]


def test_energy_is_from_the_counter_else_from_power_and_unknown_across_a_gap():
    meter, counts_mj = GpuMeter(), {0: 5e6, 1: 5.07e6, 2: 5.15e6, 3: 1000, 100: 9e6}
    pages = {at_s: dcgm(POWER_USAGE=100, TOTAL_ENERGY_CONSUMPTION=count) for at_s, count in counts_mj.items()}
    energies_j = [read(page, at_s, meter).gpu_samples[0].energy_j for at_s, page in pages.items()]
    assert energies_j == [None, 70, 80, 100, None]


@pytest.mark.e2e
def test_watch_reads_an_exporter_and_says_when_a_url_is_none(cli, gb10):
    with scripted(**{"/metrics": (200, dcgm(SM_CLOCK=1755, POWER_USAGE=300, GPU_UTIL=50).encode())}) as exporter:
        result = cli(f"watch --gpu {exporter.url}/metrics --gpu {gb10.nodes[0]} --duration 1.5s")
    assert "it is not dcgm-exporter or nvidia_gpu_exporter" in result.err
    (gpu,) = cli.report()["gpus"]
    assert (gpu["host"], gpu["name"], gpu["clock_mhz_p50"]) == (exporter.url[7:], "NVIDIA H100", 1755)
    assert gpu["energy_j"] == pytest.approx(300 * gpu["metered_s"], rel=0.01)
