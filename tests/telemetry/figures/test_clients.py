import json

import msgspec
import pytest

from support.findings import explain
from support.paths import CAPTURES
from support.rows import plant, request
from support.served import END_S, START_S, served
from support.servers import post, recorder, scripted, stop
from telemetry.figures.clients import MOST_LISTED, usage_by_client
from telemetry.figures.scope import Scope
from telemetry.store.labels import name_clients


@pytest.mark.e2e
def test_clients_are_told_apart_keep_their_hashes_and_take_names(cli, monkeypatch):
    def body(**fields):
        return json.dumps({"messages": [], "model": "m", **fields}).encode()

    with scripted() as server:
        for _ in range(2):
            process, port = recorder(cli, server.url)
            for sent, headers in [
                (body(), {"Authorization": "Bearer sk-first-key", "X-Request-Id": "mine-1"}),
                (body(user="sk-second-key"), {"x-api-key": "sk-second-key"}),
                (body(user="alice", model="n"), {"Authorization": "Bearer sk-first-key"}),
                (body(), {"User-Agent": "curl/8"}),
            ]:
                post(port, sent, **headers).read()
            report = stop(cli, process)
    assert sorted(name[:4] for name in report["by_client"]) == ["alic", "curl", "key-", "key-"]
    assert (report["busiest_half_hour"]["visitors"], report["by_model"]["m"]["output_tokens"]) == (4, 6)
    assert cli.sql("SELECT count(DISTINCT client) AS c, count(DISTINCT visitor) AS v FROM requests") == [
        {"c": 4, "v": 4}
    ]
    assert cli.sql("SELECT count(*) AS n FROM requests WHERE client_request_id = 'mine-1'") == [{"n": 2}]
    monkeypatch.setenv("KEY", "sk-first-key")
    named = json.loads(cli.here("clients --json --name ${KEY}=batch --name curl/8=probe").out)
    assert (named["batch"]["requests"], "probe" in cli("report").out) == (2, True)
    assert "never stored" in cli.here("clients --name sk-first-key=x", status=2).err
    assert not [path for path in cli.folder.rglob("*") if path.is_file() and b"-key" in path.read_bytes()]


def test_each_clients_figures_and_the_rest_as_one(db):
    own = [request(n, 100 * n, client="a", prompt_tokens=100, cached_tokens=25, output_tokens=3) for n in range(1, 21)]
    crowd = [request(0, client=f"c{n}") for n in range(MOST_LISTED + 9)]
    plant(db, requests=[*own, request(0, outcome="timeout", client="a"), *crowd])
    usage = usage_by_client(db, Scope(("run",)))
    assert msgspec.structs.astuple(usage["a"]) == (21, 2000, 60, 0.25, 1, 1 / 21, None, 1900)
    assert (list(usage)[-1], usage["(all others)"].requests) == ("(all others)", 10)


@pytest.mark.parametrize(("shared_key", "subject"), [(False, "nightly batch"), (True, "noisy")])
@pytest.mark.e2e
def test_a_noisy_client_is_named_unless_everybody_has_one_key(db, shared_key, subject):
    rows = served(extra=[(START_S + n / 5, "noisy") for n in range(5 * (END_S - START_S))])
    for n, row in enumerate(rows):
        row.client = "key-all" if shared_key else f"key-{row.visitor}"
        row.visitor = row.visitor if shared_key else f"{row.visitor}-{n % 7}"
    name_clients(db, {"key-noisy": "nightly batch"})
    (incident,) = explain(db, requests=rows)["incidents"]
    assert (incident["cause"], incident["subject"]) == ("noisy_client", subject)


def test_a_proxys_log_gives_user_agents(load):
    load(CAPTURES / "nginx/quick-restart-access-timing.log")
    (client,) = load.report()["by_client"]
    assert client in (CAPTURES / "nginx/quick-restart-access-timing.log").read_text()
