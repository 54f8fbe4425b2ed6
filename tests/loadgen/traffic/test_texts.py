"""Our prose, code and JSON, and the drafts that a server accepts of each."""

import ast
import json
import zlib
from random import Random

import pytest

from loadgen.traffic.prose import TextKind, count_pieces, prose
from loadgen.traffic.writing import json_records, python
from support.servers import event, scripted, words

MIX = '[[mix]]\nkind = "synthetic"\ntext = "{}"\noutput_tokens = 2\n'


def test_code_and_json_parse():
    for seed in range(200):
        assert ast.parse(python.write(Random(seed))).body and json.loads(json_records.write(Random(seed)))


@pytest.mark.parametrize(("kind", "least", "most"), [("prose", 0.3, 0.5), ("code", 0.2, 0.4), ("json", 0.15, 0.35)])
def test_each_kind_has_its_length_and_compresses_as_real_text_does(kind, least, most):
    text = prose("a", 2000, TextKind(kind))
    assert count_pieces(text, TextKind(kind)) == pytest.approx(2000, rel=0.02)
    assert text.startswith(prose("a", 700, TextKind(kind)))
    assert least < len(zlib.compress(text.encode())) / len(text) < most


def test_a_shared_text_opens_differently_in_each_run_and_keeps_its_size():
    texts = [prose("system", 250, salt=str(run)) for run in range(200)]
    assert len({text[:64] for text in texts}) == 200
    assert max(map(len, texts)) - min(map(len, texts)) < 64  # 16 tokens, which is vLLM's block
    assert all(texts[0].startswith(prose("system", pieces, salt="0")) for pieces in (0, 2, 12, 13))


def test_an_unknown_kind_of_text_is_named(cli):
    (cli.folder / "mix.toml").write_text(MIX.format("cod"))
    assert (
        "Did you mean 'code'?"
        in cli.here("run mix.toml --target http://127.0.0.1:9 --users 1 --requests 1", status=2).err
    )


@pytest.mark.alone
@pytest.mark.e2e
def test_drafts_are_reported_by_kind_and_a_fall_is_worse(cli):
    (cli.folder / "mix.toml").write_text(MIX.format("prose") + MIX.format("code"))
    for name, of_code in (("before", 80), ("after", 20)):

        def answer(handler, of_code=of_code):
            accepted = of_code if "code only" in handler.body["messages"][0]["content"] else 40
            handler.stream(
                [*words(2), event({}, "length", timings={"draft_n": 100, "draft_n_accepted": accepted})], 0.01
            )

        with scripted(answer) as server:
            kinds = cli.json(f"run mix.toml --target {server.url} --users 2 --requests 200 --name {name}")["by_kind"]
        shares = {kind: figures["draft_acceptance"] for kind, figures in kinds.items()}
        assert shares == {"synthetic": 0.4, "synthetic-code": of_code / 100}
    shown = cli("compare before after", status=1).out
    assert "worse" in next(line for line in shown.splitlines() if line.strip().startswith("Drafts accepted"))
