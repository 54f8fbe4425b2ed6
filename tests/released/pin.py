"""Records the names that the installed release offers: `python pin.py FOLDER`, with `tests/` on the path.

They are its commands and flags, Python names, config keys, routes, columns, JSON keys and exit statuses. Each observer
gives a set of facts, one line each. `test_interface.py` holds that today's code still has every one of them.
"""

import contextlib
import dataclasses
import gzip
import inspect
import json
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import typer

import tidegauge
from released.kept import unpack
from support.commands import Cli, in_process
from support.paths import CAPTURES
from support.processes import wait_for
from support.servers import free_port, listening
from tidegauge.cli import app

NOW_S = 1_798_700_400.0  # soon after the store was made, so that its traffic is in a nightly's last 24 hours
RUNS = [
    *("agent", "before", "typing", "outage", "killed", "ceiling-short", "ceiling-rate", "grid"),
    *("watched", "recorded", "logs", "table", "fpga-logs", "spend", "day"),
]
READING = [
    *("runs", "clients", "report outage --since +2s --until +9s", "report before --slo synthetic:latency.p95<30s"),
    *(f"{command} {run}" for command in ("report", "postmortem") for run in RUNS),
    *(f"compare {pair}" for pair in ("before after", "agent agent", "ceiling-short ceiling-long", "grid grid")),
]
# Each way that a command can end, on evidence that leaves no doubt.
ENDINGS = [
    *(
        "report before --slo latency.p95<30s",
        "report before --slo latency.p50<1ms",
        "report combined --slo ttft.p95<1s",
    ),
    *("report nothing", "report --slo tftt.p95<1s", "postmortem outage", "sql DELETE"),
    *("compare before after", "compare after before", "compare before ceiling-short"),
]
LOGS_NIGHT = 'traffic_slo = ["errors<1%"]\n[[logs]]\nname = "day"\nfiles = ["day.csv"]\nslo = ["latency.p95<9s"]\n'
LIVE_NIGHT = """
[[run]]
name = "run"
scenario = "short-agent"
simulator = "gb10"
simulator_speed = 20
users = 2
requests = 24
output_tokens = 20
slo = ["errors<5%"]

[[ceiling]]
name = "ceiling"
scenario = "synthetic"
simulator = "gb10"
simulator_speed = 20
output_tokens = 20
steps = [2]
step_duration = "1s"
"""
# Each of these files ends in a table, whose keys are found by trying every candidate in it.
CONFIG_TABLES = {
    "nightly": "",
    "nightly.run": "[[run]]\n",
    "nightly.ceiling": "[[ceiling]]\n",
    "nightly.logs": "[[logs]]\n",
    "scenario": "",
    "scenario.stages": "[[stages]]\n",
    **{f"scenario.{kind}": f'[[mix]]\nkind = "{kind}"\n' for kind in ("synthetic", "chat", "agent")},
    "scenario.tools": '[[mix]]\nkind = "agent"\n[[mix.tools]]\n',
    "scenario.tasks": '[[mix]]\nkind = "agent"\n[[mix.tasks]]\n',
    "scenario.spread": '[[mix]]\nkind = "chat"\n[mix.turns]\n',
}
DASHBOARD_PATHS = [
    *("/", "/?q=agent", "/ceilings", "/nights", "/metrics", "/compare?run=before&run=after"),
    *("/runs/agent", "/runs/agent/postmortem", "/runs/ceiling-rate", "/runs/nothing"),
]
# A short live run may or may not have these. Their own keys are pinned from the kept store.
BY_CHANCE = ("drift", "worst_window_min20", "agents", "generator", "warnings", "concurrency_per_replica")
# The keys of these are data, such as the names of tags.
KEYED_BY_DATA = ("outcomes", "tags", "settings", "server", "values", "finish_reasons", "unread_posts")
BY_NAME = ("clients", "by_client", "by_model", "by_kind", "by_backend")
UI_PATHS = ["/", "/tidegauge/state", "/stats/requests"]
USER_CLASSES = """
import inspect, json, tidegauge
methods = {"OpenAIUser": "chat text think new_session", "FpgaUser": "keystroke enter connect leave think new_session"}
def described(method):
    return [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(method).parameters.values()]
print(json.dumps({c: {m: described(getattr(getattr(tidegauge, c), m)) for m in methods[c].split()} for c in methods}))
"""


def json_keys(value, path, ignored=KEYED_BY_DATA):
    """Each key's path, with the type of its value. A list's items share one path, and a null says nothing."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key in ignored:
                yield f"{path}.{key}"
            else:
                yield from json_keys(item, f"{path}.{'*' if path.endswith(BY_NAME) else key}", ignored)
    elif isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{path}[]", ignored)
    elif value is not None:
        yield f"{path} is a {'number' if type(value) in (int, float) else type(value).__name__}"


def keys_of(folder, command):
    with mock.patch("time.time", return_value=NOW_S):
        return json_keys(json.loads(in_process(folder, [*command.split(), "--json"]).out), command.split()[0])


def reading(folder):
    for command in READING:
        yield from keys_of(folder, command)


def exit_statuses(folder):
    for command in ENDINGS:
        yield f"{command} exits with {in_process(folder, command.split()).returncode}"


def importing(folder):
    for log in ("access-timing.log", "error.log"):
        (folder / log).write_bytes((CAPTURES / f"nginx/long-streams-{log.replace('timing', 'short')}").read_bytes())
    yield from keys_of(folder, "import access-timing.log error.log --name long --timezone +00:00 --tag a=b")


def nights(folder):
    """A first night and a slower one, beside the store's own real traffic."""
    (folder / "night.toml").write_text(LOGS_NIGHT)
    rows = "sent_at,latency_ms\n"
    for latency_ms in (100, 300):
        rows += "".join(f"{NOW_S - 9000 + 10 * latency_ms + n},{latency_ms}\n" for n in range(latency_ms))
        (folder / "day.csv").write_text(rows)
        with mock.patch("vl_convert.vegalite_to_svg", return_value="<svg/>"):  # drawing is slow, and not in the JSON
            yield from keys_of(folder, "nightly night.toml")


def columns(folder):
    """Of the tables that the manual describes, and of an export."""
    manual = (Path(tidegauge.__file__).parents[1] / "docs/schema.md").read_text()
    for row in tidegauge.sql("FROM information_schema.columns", folder / "tidegauge.duckdb"):
        if all(re.search(rf"`[^`]*\b{row[name]}\b[^`]*`", manual) for name in ("table_name", "column_name")):
            yield f"{row['table_name']}.{row['column_name']} is {row['data_type']}"
    header = in_process(folder, ["export", "recorded"]).out.splitlines()[0]
    yield from (f"the CSV has {name}" for name in header.split(","))
    for line in in_process(folder, ["export", "recorded", "--format", "jsonl"]).out.splitlines():
        yield from json_keys(json.loads(line), "export")


def commands(_, group=None, prefix=""):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(_, command, f"{name} ")
            continue
        arguments = [p for p in command.params if not p.opts[0].startswith("-")]
        flags = {flag: p for p in command.params if p not in arguments for flag in p.opts}
        yield f"{prefix}{name}"
        for key, parameter in (*enumerate(arguments), *flags.items()):
            offers = {
                "exists": True,
                "is optional": not parameter.required,
                "may be repeated": parameter.multiple or parameter.nargs == -1,
                "needs no value": getattr(parameter, "is_flag", False),
                f"is read from {parameter.envvar}": parameter.envvar,
            }
            yield from (f"{prefix}{name} {key} {offer}" for offer, holds in offers.items() if holds)


def python_names(_):
    def arguments(owner, parameters):
        for place, (name, kind, default) in enumerate(parameters):
            yield f"{owner} takes {name}"
            if kind == "POSITIONAL_OR_KEYWORD":
                yield f"{owner} takes {name} in place {place}"
            if default != repr(inspect.Parameter.empty):
                yield f"{owner} does not need {name}"

    users = json.loads(subprocess.check_output([sys.executable, "-c", USER_CLASSES]))
    for user, methods in users.items():
        for method, parameters in methods.items():
            yield from arguments(f"{user}.{method}", parameters)
    for name in set(tidegauge.__all__) - users.keys():
        value = getattr(tidegauge, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            parameters = inspect.signature(value).parameters.values()
            yield from arguments(name, ((p.name, p.kind.name, repr(p.default)) for p in parameters))
        elif issubclass(value, tidegauge.TidegaugeError):
            yield f"{name} is an error with status {value.exit_code}"


def is_config_key(folder, table, key):
    """A wrong value gives another error than an unknown key."""
    if table == "threshold":
        return "there is no threshold" not in in_process(folder, ["postmortem", "--threshold", f"{key}=0"]).err
    (folder / "keys.toml").write_text(f"{CONFIG_TABLES[table]}{key} = 1979-05-27\n")
    try:
        if table.startswith("nightly"):
            tidegauge.nightly(folder / "keys.toml")
        else:
            tidegauge.run(tidegauge.Load(str(folder / "keys.toml"), "http://127.0.0.1:1"))
    except tidegauge.BadInput as error:
        return "there is no key" not in str(error)
    raise AssertionError("a file with a wrong value was taken")


def config_keys(folder):
    """Those that the manual shows. Every word of it is tried in every table."""
    manual = "".join(path.read_text() for path in Path(tidegauge.__file__).parents[1].glob("docs/**/*.md"))
    words = set(re.findall(r"(?:`|^|--threshold |[{,] )([a-z]\w+)(?=`| ?=)", manual, re.MULTILINE))
    for table in (*CONFIG_TABLES, "threshold"):
        yield from (f"{table} {word}" for word in words if is_config_key(folder, table, word))


def fetch(url):
    try:
        with urllib.request.urlopen(url) as response:
            return f"{response.status} {response.headers.get_content_type()}", response.read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.headers.get_content_type()}", ""


def routes(folder):
    cli, port, dashboard_port = Cli(folder), free_port(), free_port()
    with contextlib.closing(cli):
        cli.start(f"ui --port {port} --dashboard-port {dashboard_port}")
        wait_for(lambda: listening(port))
        ui, dashboard = (f"http://127.0.0.1:{number}" for number in (port, dashboard_port))
        yield from (f"dashboard {path} gives {fetch(dashboard + path)[0]}" for path in DASHBOARD_PATHS)
        yield from (f"ui {path} gives {fetch(ui + path)[0]}" for path in UI_PATHS)
        yield from re.findall(r"# TYPE (.+)", fetch(f"{dashboard}/metrics")[1])
        yield from json_keys(json.loads(fetch(f"{ui}/tidegauge/state")[1]), "state")


def live_commands(folder):
    cli = Cli(folder)
    with contextlib.closing(cli):
        simulators = [cli.start(f"sim {kind} --port 0 --speed 20 --json") for kind in ("fpga", "gb10")]
        fpga, gb10 = (json.loads(process.stdout.readline()) for process in simulators)
        load = f"synthetic --target {gb10['target']} --replica {gb10['replicas'][0]} --output-tokens 20"
        (folder / "night.toml").write_text(f'store = "night.duckdb"\n{LIVE_NIGHT}')
        seen = {
            "sim fpga": fpga,
            "sim gb10": gb10,
            "run": cli.json(f"run {load} --users 2 --duration 2s --slo errors<5%"),
            "ceiling": cli.json(f"ceiling {load} --steps 4 --step-duration 2s --slo errors<5% --against typing"),
            "watch": cli.json(f"watch --replica {gb10['replicas'][0]} --duration 2s"),
            "record": cli.json(f"record --target {gb10['target']} --port 0 --duration 0.1s", status=3),
            "nightly": cli.json("nightly night.toml"),
        }
    for command, value in seen.items():
        yield from json_keys(value, command, KEYED_BY_DATA + BY_CHANCE)
    # A night finds its baseline by this key, so another key would lose every user's history.
    yield from (f"the nightly's {job['name']} has the key {job['key']}" for job in seen["nightly"]["results"])


OBSERVERS = (commands, python_names, exit_statuses, columns, importing, reading, nights, routes, live_commands)


def record(release):
    pinned = {}
    for observer in (*OBSERVERS, config_keys):
        with tempfile.TemporaryDirectory() as folder:
            if observer is not config_keys:
                unpack(release, Path(folder))
            pinned[observer.__name__] = sorted(set(observer(Path(folder))))
    (release / "interface.json.gz").write_bytes(gzip.compress(json.dumps(pinned, indent=1).encode(), mtime=0))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
