import pytest

from loadgen.scenario import load_scenario
from telemetry.errors import BadInput


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[[mix]]\nkind = "chat"\n[[mix]]\nkind = "chat"\nthink = 3',
            "line 5, mix[1]: there is no key 'think'. Did you mean 'think_s'?",
        ),
        ('[[mix]]\nkind = "chats"', "Did you mean 'chat'?"),
        ('[[mix]]\nkind = "chat"\nturns = {median = 3}', "line 3, mix[0].turns: give both median and p95"),
        ('[[mix]]\nkind = "chat"\nprompt_file = "no.txt"', "no file"),
        ('[[mix]]\nkind = "agent"\n[[mix.tasks]]\nprompt = "x"\nexpect = "set_time"', "Did you mean 'set_timer'?"),
        ("[[mix]\n", "line 1"),
    ],
)
def test_scenario_errors(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text, encoding="utf-8-sig")
    with pytest.raises(BadInput) as error:
        load_scenario(str(tmp_path / "s.toml"))
    assert message in str(error.value)
