import pytest

from support.paths import CAPTURES

COLUMNS = "gpu, clock_mhz, power_w, busy_share, memory_used_bytes, throttle_reasons"
HEADER = "timestamp, clocks.current.sm [MHz], power.draw [W], utilization.gpu [%], memory.used [MiB]"


def test_the_h200s_logs(load):
    folder = CAPTURES / "incidents/gpu-neighbour"
    imported = load(folder / "nvidia-smi.csv", folder / "nvidia-smi-apps.csv")
    lines = [len((folder / name).read_text().splitlines()) - 1 for name in ("nvidia-smi.csv", "nvidia-smi-apps.csv")]
    assert [(file["added"], file["bad"]) for file in imported["files"]] == [(count, 0) for count in lines]
    assert load.sql(f"SELECT {COLUMNS} FROM gpu_samples ORDER BY ts LIMIT 1") == [(0, 1980, 280.85, 0, 64599 << 20, 0)]
    assert load.sql("SELECT DISTINCT pid, name FROM gpu_processes ORDER BY pid") == [
        (937, "python3"),
        (3929, "python3"),
    ]


@pytest.mark.parametrize("cells", ["799 MHz, 19.50 W, 96 %, [N/A]", "799, 19.50, 96, [Not Supported]"])
def test_what_a_gb10_does_not_report_is_unknown(load, cells):
    load.write("gpu.csv", f"{HEADER}\n2026/12/25 12:00:00.000, {cells}\n")
    load("gpu.csv")
    assert load.sql(f"SELECT {COLUMNS} FROM gpu_samples") == [(0, 799, 19.5, 0.96, None, None)]


def test_two_gpus_with_no_index_and_a_header_for_each_round(load):
    rounds = (
        f"{HEADER}\n2026/12/25 12:00:0{n}.000, 900, 50, 9, 1\n2026/12/25 12:00:0{n}.002, 1900, 300, 99, 1\n"
        for n in range(3)
    )
    load.write("gpu.csv", "".join(rounds))
    assert load("gpu.csv")["files"][0]["bad"] == 0
    assert [(gpu["index"], gpu["clock_mhz_p50"], gpu["energy_j"]) for gpu in load.report()["gpus"]] == [
        (0, 900, 100),
        (1, 1900, 600),
    ]


def test_a_log_without_times_is_refused_with_the_mend(cli, load):
    load.write("gpu.csv", "power.draw [W], temperature.gpu\n20 W, 40\n")
    assert "Put timestamp among the fields" in cli.error("import gpu.csv")
