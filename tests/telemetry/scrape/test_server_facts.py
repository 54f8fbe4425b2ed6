import json

from loadgen.preflight import preflight
from loadgen.target import Target
from support.paths import CAPTURES
from support.servers import scripted
from telemetry.scrape.server_facts import facts_in

METRICS = (CAPTURES / "openai/vllm-metrics-busy.prom").read_bytes()


def vllm(version):
    models = {"data": [{"id": "other", "root": "x"}, {"id": "m", "root": "/models/m", "max_model_len": 2048}]}
    pages = {"/v1/models": json.dumps(models).encode(), "/version": json.dumps({"version": version}).encode()}
    return scripted(**{path: (200, body) for path, body in (pages | {"/metrics": METRICS}).items()})


def test_vllm_and_replicas_that_differ():
    with vllm("0.28.0") as a, vllm("0.30.0") as b:
        preflight(alone := Target(url=f"{a.url}/v1", timeout_s=1, model="m"))
        preflight(both := Target(url=a.url, timeout_s=1, model="m"), [a.url, b.url])
    expected = {"version": "0.28.0", "model_file": "/models/m", "context": "2048", "cache.block_size": "128"}
    assert alone.facts.items() >= expected.items()
    assert both.facts == alone.facts | {"version": "0.28.0 / 0.30.0"}


def test_only_known_plain_fields_are_kept():
    props = {"total_slots": 4, "chat_template": "secret", "model_path": {"a": 1}, "default_generation_settings": []}
    assert facts_in({"/v1/models": '{"data": [1]}', "/version": "<html>", "/props": json.dumps(props)}, "", None) == {
        "slots": "4"
    }


def test_a_request_may_fill_one_slot_and_not_the_context_that_the_slots_share():
    models = {"data": [{"id": "m", "meta": {"n_ctx": 8192}}]}
    props = {"total_slots": 4, "default_generation_settings": {"n_ctx": 2048}}
    pages = {"/v1/models": models, "/props": props}
    with scripted(**{path: (200, json.dumps(page).encode()) for path, page in pages.items()}) as server:
        preflight(target := Target(url=server.url, timeout_s=1))
    assert target.context_tokens == 2048
