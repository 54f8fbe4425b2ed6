"""Which model each request of a run asks for."""

import json
from collections import Counter

import pytest

from support.rows import plant, request
from support.servers import HELLO, event, scripted
from telemetry.store.access import writing

pytestmark = pytest.mark.e2e
LISTED = [{"id": "small", "max_model_len": 100_000}, {"id": "big", "max_model_len": 600}]
PAGES = {"/v1/models": (200, json.dumps({"data": LISTED}).encode())}


def words_in(body):
    return sum(len(message["content"].split()) for message in body["messages"])


def counting(handler):
    """The big model's tokenizer makes twice as many tokens."""
    tokens = words_in(handler.body) * (2 if handler.body["model"] == "big" else 1)
    handler.stream([HELLO, event(usage={"completion_tokens": 2, "prompt_tokens": tokens})])


def test_each_part_of_a_mix_has_its_own_model_calibration_and_context(cli):
    sized = '[[mix]]\nkind = "synthetic"\nname = "{0}"\nmodel = "{0}"\nprompt_tokens = 400\n'
    chat = '[[mix]]\nkind = "chat"\nmodel = "big"\nturns = 30\nthink_s = 0\nprompt_tokens = 100\noutput_tokens = 2\n'
    (cli.folder / "s.toml").write_text(sized.format("small") + sized.format("big") + chat)
    with scripted(counting, **PAGES) as server:
        cli(f"run s.toml --target {server.url} --users 2 --requests 150 --seed 1")
    sizes = "median(prompt_tokens) AS usual, max(prompt_tokens) AS most"
    found = {
        (row["kind"], row["model"]): row for row in cli.sql(f"SELECT kind, model, {sizes} FROM requests GROUP BY ALL")
    }
    assert [found[model, model]["usual"] for model in ("small", "big")] == pytest.approx([400, 400], rel=0.1)
    assert len(found) == 3 and found["chat", "big"]["most"] < 1000


@pytest.mark.parametrize(
    ("flags", "asked", "moved"),
    [
        ("", {"small": 3 + 1, "big": 2}, "'gone'"),
        ("--model-map gone=big --model-map big=small", {"small": 3 + 2, "big": 1}, None),
        ("--model big", {"big": 6}, "'small' and 'gone'"),
    ],
)
def test_a_replay_sends_each_request_to_its_own_model_or_says_otherwise(cli, flags, asked, moved):
    models = ["small"] * 3 + ["big"] * 2 + ["gone"]
    with writing(cli.store) as db:
        plant(
            db,
            "day",
            requests=[request(n / 9, model=m, prompt_tokens=9, output_tokens=2) for n, m in enumerate(models)],
        )
    with scripted(**PAGES) as server:
        report = cli.json(f"run replay --from-run day --target {server.url} {flags}")
        assert "Did you mean 'big'" in cli.error(f"run replay --from-run day --target {server.url} --model-map bigg=a")
    assert Counter(seen["body"]["model"] for seen in server.seen) == asked
    notes = [note for note in report["notes"] if "--model-map" in note]
    assert [moved in note for note in notes] == ([True] if moved else [])
