import pytest

from support.rows import plant
from telemetry.errors import BadInput
from telemetry.records import RunSource
from telemetry.store.access import writing
from tidegauge import Load
from tidegauge.workflows.nightly.config import read_config
from tidegauge.workflows.targets import with_named_target

LAB = """[targets.other]
url = "ws://fpga:8090"

[targets.lab]
url = "http://proxy:8000"
replica = ["http://a:8000"]
gpu = ["http://a:9400"]
slo = ["errors<1%", "throughput>5"]
"""


@pytest.fixture
def named(tmp_path):
    (tmp_path / "tidegauge.toml").write_text(LAB)
    return lambda source=RunSource.RUN, target="lab", **flags: with_named_target(
        Load("agent", target, **flags), source, tmp_path
    )


def test_a_name_fills_in_what_no_flag_gave(named):
    load = named(users=8, replica=["http://b:8000"])
    assert (load.target, load.replica, load.gpu) == ("http://proxy:8000", ["http://b:8000"], ["http://a:9400"])
    assert (load.duration, named(requests=5).duration, named(target="http://x:1").gpu) == ("1m", None, [])


def test_each_command_takes_the_slos_that_it_can_judge(named):
    sources = (RunSource.RUN, RunSource.CEILING, RunSource.WATCH, RunSource.GRID)
    assert [named(source).slo for source in sources] == [
        ["errors<1%", "throughput>5"],
        ["errors<1%"],
        ["throughput>5"],
        [],
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("targets.lab", "targets.labs", "Did you mean 'labs'"),
        ("replica =", "replicas =", r"line 6, targets\.lab: there is no key 'replicas'\. Did you mean 'replica'"),
        ("errors<1%", "errors", r"tidegauge\.toml, targets\.lab: --slo 'errors'"),
        ("http://proxy", "http://me:pw@proxy", "holds a password"),
    ],
)
def test_a_mistake_in_the_file_is_named(named, tmp_path, old, new, words):
    (tmp_path / "tidegauge.toml").write_text(LAB.replace(old, new))
    with pytest.raises(BadInput, match=words):
        named()


def test_a_nightly_finds_the_names_beside_its_own_file(named, tmp_path):
    (tmp_path / "n.toml").write_text('[[run]]\nname = "a"\nscenario = "chat"\ntarget = "lab"\nusers = 1\n')
    load = read_config(tmp_path / "n.toml").run[0].load()
    assert (load.target, load.replica) == ("http://proxy:8000", ["http://a:8000"])


@pytest.mark.e2e
def test_a_run_by_name_and_the_notice_that_its_name_is_taken(cli, gb10):
    (cli.folder / "tidegauge.toml").write_text(f'[targets.lab]\nurl = "{gb10.target}"\nduration = "1s"\n')
    with writing(cli.store) as db:
        plant(db, "earlier", {"name": "try", "created_at": 1})
    said = cli("run short-agent --target lab --users 2 --name try").err
    assert "'try' now points to the new run" in said and "as earlier" in said
    assert cli.json("report try")["run"]["target"] == gb10.target


@pytest.mark.e2e
@pytest.mark.parametrize(("typed", "offered"), [("run chat --target l", "lab"), ("report fi", "first"), ("gr", "grid")])
def test_the_shell_completes(cli, named, typed, offered):
    with writing(cli.store) as db:
        plant(db, run={"name": "first"})
    env = {"_TIDEGAUGE_COMPLETE": "complete_bash", "COMP_WORDS": f"tidegauge {typed}"}
    assert cli("", env=env | {"COMP_CWORD": str(len(typed.split()))}).out.split() == [offered]
