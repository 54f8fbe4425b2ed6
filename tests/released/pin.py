"""Records what the installed release does with a kept store: `python pin.py FOLDER`, with `tests/` on the path.

`test_released.py` makes the same observations of today's code, and holds them to the record. A later release may add
keys, flags, names and routes. It may not drop or change any.
"""

import contextlib
import csv
import dataclasses
import gzip
import inspect
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import duckdb
import typer

import tidegauge
from support.commands import Cli, in_process
from support.paths import CAPTURES
from support.processes import wait_for
from support.servers import free_port, listening
from tidegauge.cli import app

_ids = itertools.count()
NOW_S = 1_798_221_600.0  # soon after the store was made, so that its traffic is in a nightly's last 24 hours
RUNS = [
    *("agent", "before", "typing", "outage", "killed", "ceiling-short", "ceiling-rate", "night-run"),
    *("watched", "recorded", "logs", "combined", "table", "fpga-logs"),
]
PRUNED_RUN = "20261225-163319-0bf767"
READING = [
    "runs",
    *(f"{command} {run}" for command in ("report", "postmortem") for run in RUNS),
    f"report {PRUNED_RUN}",
    f"report {PRUNED_RUN} --slo errors<1%",
    "report before --slo latency.p95<30s --slo synthetic:ttft.max<=9s --slo tpot.p50<1s",
    "report before --slo latency.p50<1ms",
    "report combined --slo ttft.p95<1s --slo other:errors<1%",
    "report killed --slo errors<1% --slo latency.p99<200ms",
    "report outage --since +2s --until +9s",
    "report outage --since +1h",
    "report nothing",
    "report --slo tftt.p95<1s",
    "postmortem --since 2026-12-25T16:34:40Z --until 2026-12-25T16:35:28Z",
    "postmortem outage --threshold outage_s=30 --threshold proxy_lag_s=60",
    "postmortem --since 2020-01-01T00:00:00Z --until 2020-01-02T00:00:00Z",
    *(f"compare {pair}" for pair in ("before after", "after before", "before before", "agent agent", "before outage")),
    *(f"compare {pair}" for pair in ("ceiling-short ceiling-long", "ceiling-short ceiling-rate", "before watched")),
    "compare before after --min-change 99%",
    "compare before ceiling-short",
    "sql DELETE",
]
IMPORTING = [
    "import quick-restart-access-timing.log quick-restart-error.log quick-restart-events.csv",
    "import grown-access.log grown-error.log",
    "import quick-restart-access-timing.log --into combined",
    "import long-streams-access-short.log long-streams-error.log --name long --timezone +00:00 --tag a=b",
    "import telemetry.jsonl telemetry.rollup.jsonl rotation-events.synthetic.jsonl --name fpga-again",
    "import untidy.csv --name untidy --map sent_at=When --date-order dmy --target http://proxy:8000",
    "import untidy.csv --name ambiguous --map sent_at=When",
    *(f"report {run}" for run in ("logs", "combined", "long", "untidy")),
]
UNTIDY = """When;Latency MS;Outcome
01/02/2026 10:00:00;1,5;ok
01/02/2026 10:00:01;fast;ok
01/02/2026 10:00:02;9;timeout
"""
LOGS_NIGHT = 'traffic_slo = ["errors<1%"]\n[[logs]]\nname = "day"\nfiles = ["day.csv"]\nslo = ["latency.p95<9s"]\n'
LIVE_NIGHT = """
[[run]]
name = "run"
scenario = "short-agent"
simulator = "gb10"
simulator_speed = 20
users = 2
requests = 12
output_tokens = 20
slo = ["errors<1%"]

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
    *("/", "/?q=agent", "/ceilings", "/nights", "/metrics", "/dashboard.js", "/compare?run=before&run=after"),
    *("/runs/agent", "/runs/agent?from=1798216425&to=1798216427&findings=1", "/runs/agent/postmortem"),
    *("/runs/ceiling-rate", f"/runs/{PRUNED_RUN}", "/runs/nothing", "/compare"),
]
# A short live run may or may not have these. Their own keys are pinned from the kept store.
NULL_BY_CHANCE = ("drift", "worst_window_min20", "outcomes", "agents")
UI_PATHS = ["/", "/tidegauge/state", "/tidegauge/locust.js", "/stats/requests"]
USER_CLASSES = """
import inspect, json, tidegauge
methods = {"OpenAIUser": "chat text think new_session", "FpgaUser": "keystroke enter connect leave think new_session"}
def described(method):
    return [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(method).parameters.values()]
print(json.dumps({c: {m: described(getattr(getattr(tidegauge, c), m)) for m in methods[c].split()} for c in methods}))
"""


def unpack(release, folder):
    (folder / "tidegauge.duckdb").write_bytes(gzip.decompress((release / "store.duckdb.gz").read_bytes()))
    shutil.copytree(release / "journal", folder / "tidegauge.duckdb.journal")


def observe(folder, command, *more):
    """A command's exit status and JSON, without what differs each time: new ids, and the folder's name."""
    with mock.patch("time.time", return_value=NOW_S), mock.patch("secrets.token_hex", lambda _: f"new{next(_ids)}"):
        finished = in_process(folder, [*command.split(), *more, "--json"])
    text = re.sub(r"\d{8}-\d{6}-new\d+", "NEW", finished.out.replace(str(folder), "FOLDER"))
    return {"status": finished.returncode, "json": json.loads(text or "null")}


def reading(folder):
    return {command: observe(folder, command) for command in READING}


def importing(folder):
    for capture in (*CAPTURES.glob("nginx/*"), *CAPTURES.glob("fpga/*")):
        shutil.copy(capture, folder)
    (folder / "untidy.csv").write_text(UNTIDY)
    for kind, name in (("access", "access-timing"), ("error", "error")):
        text = (folder / f"quick-restart-{name}.log").read_text()
        later = text.splitlines()[-1].replace("04:17", "04:18").replace("17981722", "17981723")
        (folder / f"grown-{kind}.log").write_text(f"{text}{later}\n")
    return {command: observe(folder, command) for command in IMPORTING}


def nights(folder):
    """A first night, a slower one, and one that accepts it, beside the store's own real traffic."""
    (folder / "night.toml").write_text(LOGS_NIGHT)
    seen, rows = {}, "sent_at,latency_ms\n"
    for name, latency_ms, flags in (("first", 100, ""), ("slower", 300, ""), ("accepted", 301, "--accept")):
        rows += "".join(f"{NOW_S - 9000 + 10 * latency_ms + n},{latency_ms}\n" for n in range(latency_ms))
        (folder / "day.csv").write_text(rows)
        with mock.patch("vl_convert.vegalite_to_svg", return_value="<svg/>"):  # drawing is slow, and not in the JSON
            seen[name] = observe(folder, f"nightly night.toml {flags}")
    return seen | {"check": observe(folder, "nightly night.toml --check")}


def exports(folder):
    lines = in_process(folder, ["export", "recorded", "--format", "jsonl"]).out.splitlines()
    table = in_process(folder, ["export", "recorded"]).out
    return {
        "jsonl": list(map(json.loads, lines)),
        "csv": list(csv.DictReader(io.StringIO(table))),
        "columns": dict(enumerate(table.splitlines()[0].split(","))),
        "sql": observe(folder, "sql", "SELECT sent_at, latency_ms, [kind] AS kinds FROM requests ORDER BY 1 LIMIT 2"),
    }


def tables(folder):
    """Each table's size, and each column's type and number of values, once the journal is loaded."""
    in_process(folder, ["runs"])
    with duckdb.connect(folder / "tidegauge.duckdb", read_only=True) as store:
        return {
            table: {
                column: [kind, *store.execute(f'SELECT count(*), count("{column}") FROM {table}').fetchone()]
                for column, kind, *_ in store.execute(f"DESCRIBE {table}").fetchall()
            }
            for (table,) in store.execute("SHOW TABLES").fetchall()
        }


def commands(group=None, prefix=""):
    found = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            found |= commands(command, f"{name} ")
            continue
        arguments = [p for p in command.params if not p.opts[0].startswith("-")]
        flags = {flag: p for p in command.params if p not in arguments for flag in p.opts}
        found[prefix + name] = {
            str(key): [p.metavar, p.required, p.multiple, p.nargs, str(p.default), p.envvar]
            for key, p in (*enumerate(arguments), *flags.items())
        }
    return found


def python_names():
    def arguments(parameters):
        """By place too, where a caller may give them so."""
        return {
            name: [None if kind == "KEYWORD_ONLY" else place, kind, default]
            for place, (name, kind, default) in enumerate(parameters)
        }

    users = json.loads(subprocess.check_output([sys.executable, "-c", USER_CLASSES]))
    found = {name: {method: arguments(parameters) for method, parameters in users[name].items()} for name in users}
    for name in set(tidegauge.__all__) - users.keys():
        value = getattr(tidegauge, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            parameters = inspect.signature(value).parameters.values()
            found[name] = arguments(
                (p.name, p.kind.name, re.sub("<function.*", "a function", repr(p.default))) for p in parameters
            )
        else:
            found[name] = [value.exit_code, issubclass(value, tidegauge.TidegaugeError)]
    return found


def config_keys(folder, candidates):
    """Which of the candidates each table takes. A wrong value gives another error than an unknown key."""

    def is_known(table, key):
        (folder / "keys.toml").write_text(f"{CONFIG_TABLES[table]}{key} = 1979-05-27\n")
        try:
            if table.startswith("nightly"):
                tidegauge.nightly(folder / "keys.toml")
            else:
                tidegauge.run(tidegauge.Load(str(folder / "keys.toml"), "http://127.0.0.1:1"))
        except tidegauge.BadInput as error:
            return "there is no key" not in str(error)
        raise AssertionError("a file with a wrong value was taken")

    return {table: {key: True for key in keys if is_known(table, key)} for table, keys in candidates.items()}


def thresholds(folder, candidates):
    def is_known(name):
        return "there is no threshold" not in in_process(folder, ["postmortem", "--threshold", f"{name}=0"]).err

    return {name: True for name in candidates if is_known(name)}


def fetch(url):
    try:
        with urllib.request.urlopen(url) as response:
            return [response.status, response.headers.get_content_type()], response.read().decode()
    except urllib.error.HTTPError as error:
        return [error.code, error.headers.get_content_type()], ""


def routes(folder):
    cli, port, dashboard_port = Cli(folder), free_port(), free_port()
    with contextlib.closing(cli):
        cli.start(f"ui --port {port} --dashboard-port {dashboard_port}")
        wait_for(lambda: listening(port))
        ui, dashboard = (f"http://127.0.0.1:{number}" for number in (port, dashboard_port))
        return {
            "dashboard": {path: fetch(dashboard + path)[0] for path in DASHBOARD_PATHS},
            "metrics": dict(re.findall(r"# TYPE (\S+) (\S+)", fetch(f"{dashboard}/metrics")[1])),
            "ui": {path: fetch(ui + path)[0] for path in UI_PATHS},
            "state": shape(json.loads(fetch(f"{ui}/tidegauge/state")[1])),
        }


def shape(value):
    """The keys of a value whose figures differ each time. A list is stood for by its first item."""
    if isinstance(value, dict):
        return {key: {} if key in NULL_BY_CHANCE else shape(item) for key, item in value.items()}
    return {"first": shape(value[0])} if isinstance(value, list) and value else {}


def live_commands(folder):
    cli = Cli(folder)
    with contextlib.closing(cli):
        simulators = [cli.start(f"sim {kind} --port 0 --speed 20 --json") for kind in ("fpga", "gb10")]
        fpga, gb10 = (json.loads(process.stdout.readline()) for process in simulators)
        load = f"synthetic --target {gb10['target']} --replica {gb10['replicas'][0]} --output-tokens 20"
        (folder / "night.toml").write_text(f'store = "night.duckdb"\n{LIVE_NIGHT}')
        night = cli.json("nightly night.toml")
        seen = {
            "sim fpga": fpga,
            "sim gb10": gb10,
            "run": cli.json(f"run {load} --users 2 --duration 2s --slo errors<1%"),
            "ceiling": cli.json(f"ceiling {load} --steps 4 --step-duration 2s --slo errors<1% --against typing"),
            "watch": cli.json(f"watch --replica {gb10['replicas'][0]} --duration 2s"),
            "record": cli.json(f"record --target {gb10['target']} --port 0 --duration 0.1s", status=3),
            "nightly": night | {job["kind"]: job for job in night["results"]},
        }
    # A night finds its baseline by this key, so another key would lose every user's history.
    return shape(seen) | {"keys": [job["key"] for job in night["results"]]}


OBSERVERS = (reading, importing, nights, exports, tables, routes, live_commands)


def record(release):
    pinned = {"commands": commands(), "python_names": python_names()}
    for observer in OBSERVERS:
        with tempfile.TemporaryDirectory() as folder:
            unpack(release, Path(folder))
            pinned[observer.__name__] = observer(Path(folder))
    # Any key is a word of the source.
    source = "".join(path.read_text() for path in Path(tidegauge.__file__).parents[1].glob("[lrt][oei]*/**/*.py"))
    candidates = sorted(set(re.findall(r"^    ([a-z]\w+): ", source, re.MULTILINE)))
    with tempfile.TemporaryDirectory() as folder:
        pinned["config_keys"] = config_keys(Path(folder), dict.fromkeys(CONFIG_TABLES, candidates))
        pinned["thresholds"] = thresholds(Path(folder), candidates)
    (release / "pinned.json.gz").write_bytes(gzip.compress(json.dumps(pinned, indent=1).encode(), mtime=0))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
