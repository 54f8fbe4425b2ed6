import socket
import subprocess
from pathlib import Path

import psutil
import pytest

STAND_IN = Path(__file__).with_name("stand_in_nvml.c").read_text()


@pytest.fixture
def driver(program, tmp_path):
    """Builds a library in the place of NVIDIA's, and gives the environment that loads it."""

    def build(source):
        command = [program("cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
        subprocess.run(command, input=source, text=True, check=True)
        return {"LD_LIBRARY_PATH": str(tmp_path)}

    return build


@pytest.mark.e2e
def test_a_gb10_through_the_real_bindings(cli, driver):
    watch = cli.start("watch --gpu local --duration 2s", env=driver(STAND_IN))
    cli.finish(watch)
    columns = "host, name, clock_mhz, power_w, temperature_c, busy_share, throttle_reasons, memory_used_bytes"
    (reading,) = cli.sql(f"SELECT DISTINCT {columns} FROM gpu_samples")
    assert list(reading.values()) == [socket.gethostname(), "NVIDIA GB10", 799, 19.5, 44, 0.96, 0, None]
    assert cli.sql("SELECT DISTINCT pid, name, gpu, memory_bytes FROM gpu_processes") == [
        {"pid": watch.pid, "name": "tidegauge", "gpu": 0, "memory_bytes": None}
    ]
    assert cli.sql("SELECT DISTINCT memory_total_bytes AS b, other_signals['swap_total_bytes'] AS s FROM samples") == [
        {"b": psutil.virtual_memory().total, "s": psutil.swap_memory().total}
    ]


@pytest.mark.e2e
def test_memory_that_the_driver_reserves_is_not_in_use(cli, driver):
    cli("watch --gpu local --duration 2s", env=driver(f"#define OWN_MEMORY\n{STAND_IN}"))
    assert cli.sql("SELECT DISTINCT memory_used_bytes AS used, memory_total_bytes AS total FROM gpu_samples") == [
        {"used": 0, "total": 81559 * 2**20}
    ]


@pytest.mark.e2e
def test_a_driver_that_is_not_loaded_is_refused_before_anything_is_stored(cli, driver):
    env = driver("int nvmlInitWithFlags(unsigned flags) { return 9; }")
    assert "Run this where nvidia-smi works" in cli.error("watch --gpu local --duration 1s", env=env, status=3)
    assert not cli.store.exists()
