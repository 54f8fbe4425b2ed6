import pytest

from loadgen.traffic.prompt_files import read_prompts
from support.paths import CAPTURES
from telemetry.errors import BadInput


@pytest.mark.parametrize("name", ["prompts-alpaca.json", "prompts-batch.jsonl"])
def test_a_data_set_gives_its_prompts_and_not_its_json(name):
    prompts = read_prompts(CAPTURES / "files" / name)
    assert len(prompts) == 3
    assert not set("{}[]") & set("".join(prompts))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "One\n\nTwo\n"),
        ("p.txt", '["One", "Two"]'),
        ("p.csv", "id;Prompt\n1;One\n2;Two\n"),
        ("p.txt", '{"Question": "One"}\n{"conversations": [{"from": "human", "value": "Two"}]}'),
        ("p.json", '[{"messages": [{"role": "user", "content": [7, {"text": "One"}]}]}, {"turns": ["Two", "x"]}]'),
    ],
)
def test_each_common_shape(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == ["One", "Two"]


def test_an_item_with_no_prompt_is_named(tmp_path):
    (tmp_path / "p").write_text('{"prompt": "One"}\n{"answer": 4}\n')
    with pytest.raises(BadInput, match="item 2: it holds no prompt"):
        read_prompts(tmp_path / "p")
