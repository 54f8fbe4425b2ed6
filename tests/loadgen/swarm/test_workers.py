"""Several workers, local and remote."""

import contextlib
import json
import select
import socket
import threading
import time

import pytest

from support.processes import all_gone, children, wait_for
from support.servers import free_port, scripted

pytestmark = pytest.mark.e2e

PLAN = (
    "SELECT asked_prompt_tokens AS size, epoch(sent_at) - wait_ms / 1000 AS due FROM requests "
    "WHERE run_id = '{}' ORDER BY due"
)
# Both clocks 5 s ahead, as on another machine.
SKEWED = (
    "import time\nfor name in ('time', 'monotonic'): setattr(time, name, lambda real=getattr(time, name): real() + 5)"
)


class Relay:
    """A TCP link that can be cut. While it is, what is sent is lost."""

    def __init__(self, to_port):
        self.listener, self.to_port, self.cut = socket.create_server(("127.0.0.1", 0)), to_port, False
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.to_port)) as far:
                    self._pump({near: far, far: near})

    def _pump(self, peers):
        lost = False
        while self.cut or not lost:
            for side in select.select(list(peers), [], [], 0.05)[0]:
                if not (data := side.recv(1 << 16)):
                    return
                if not (lost := lost or self.cut):
                    peers[side].sendall(data)


@pytest.mark.alone
def test_one_seed_gives_one_plan_for_any_number_of_workers(cli, gb10):
    (cli.folder / "s.toml").write_text('[[mix]]\nkind="synthetic"\nprompt_tokens={min=10,max=900}\noutput_tokens=2')
    plans = []
    for workers in (1, 3):
        report = cli.json(f"run s.toml --target {gb10.target} --rate 30 --duration 2s --seed 5 --workers {workers}")
        plans.append(cli.sql(PLAN.format(report["run"]["run_id"])))
        assert report["generator"]["workers"] == workers
    assert [row["size"] for row in plans[0]] == [row["size"] for row in plans[1]]
    one, three = ([row["due"] - plan[0]["due"] for row in plan] for plan in plans)
    assert one == pytest.approx(three, abs=0.02)


@pytest.mark.alone
def test_a_remote_worker_with_a_wrong_clock_and_a_cut_link_loses_and_doubles_nothing(cli, tmp_path_factory):
    rows = ({"timestamp": 50 * n, "input_length": 10 + n, "output_length": 2} for n in range(120))
    (cli.folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    elsewhere, port = tmp_path_factory.mktemp("elsewhere"), free_port()
    (elsewhere / "sitecustomize.py").write_text(SKEWED)
    relay = Relay(port)
    with scripted() as server, relay.listener:
        master = cli.start(
            f"run replay --trace t.jsonl --target {server.url} --remote-workers 1 --listen 127.0.0.1:{port}"
        )
        worker = type(cli)(elsewhere).start(f"worker 127.0.0.1:{relay.port}", env={"PYTHONPATH": str(elsewhere)})
        try:
            wait_for(lambda: len(server.seen) > 20)
            relay.cut = True
            time.sleep(4.5)  # longer than Locust's own patience
            relay.cut = False
            cli.finish(master)
            cli.finish(worker)
        finally:
            worker.kill()
    report = cli.report()
    assert (report["outcomes"], report["generator"]["workers"], report["generator"]["gaps"]) == ({"ok": 120}, 2, [])
    stored = sorted(row["request_id"] for row in cli.sql("SELECT request_id FROM requests"))
    assert stored == sorted(seen["headers"]["X-Request-Id"] for seen in server.seen)
    assert [row["size"] for row in cli.sql(PLAN.format(report["run"]["run_id"]))] == list(range(10, 130))


def test_a_killed_worker_leaves_a_stated_gap(cli, gb10):
    process = cli.start(f"run synthetic --target {gb10.target} --users 4 --workers 2 --duration 4s")
    cli.journalled('"worker":"w1"', 6)
    family = children(process)
    family["tidegauge.swarm worker w1"].kill()
    assert "Records are missing: worker w1" in cli.finish(process, 3).out
    assert cli.report()["run"]["status"] == "interrupted"
    assert cli.sql("SELECT count(*) = count(DISTINCT request_id) AS once FROM requests") == [{"once": True}]
    assert all_gone(family.values())
