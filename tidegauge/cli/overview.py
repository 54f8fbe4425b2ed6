"""The list of commands in `--help`: by job, each with an example."""

from typing import Any

from typer.core import TyperGroup

from tidegauge.cli.output import CLOSED_PIPE_STATUS, drop_output

_URL = "--target http://HOST:8000"
# Each example begins with its command's name.
JOBS = {
    "Try it out": {
        "demo": "See it all on the simulators, in about a minute",
        "sim gb10 --fault death:0@30s+20s": "Run a simulated server to practise on",
    },
    "Send load": {
        f"run chat {_URL} --users 8 --duration 2m": "Send load, and report on it",
        f"ceiling chat {_URL} --slo 'ttft.p95<2s'": "Find how much a server can take",
        f"grid {_URL} --depth 0,4096 --users 1,4": "Measure prefill and decode speed by context depth",
        f"check {_URL} --against last-good": "Tell whether a build still gives right answers",
        f"ui {_URL}": "Start and steer load from a browser",
        "nightly nightly.toml": "Run the night's tests, and judge them against earlier nights",
        "worker MASTER:5557": "Add this machine to a run that another has started",
    },
    "Collect real traffic": {
        f"record {_URL} --port 8070": "Pass traffic through, store it, and announce incidents",
        "watch --replica http://HOST:8000": "Read replicas, hosts and GPUs, and announce incidents",
        "import access.log error.log --name tuesday": "Make a run from logs, tables or Prometheus",
    },
    "Understand it": {
        "report tuesday": "Give a run's figures and verdict",
        "postmortem tuesday --html tuesday.html": "Explain what went wrong, and why",
        "explain REQUEST_OR_SESSION_ID": "Say why one turn or session was slow",
        "compare before after": "Say whether one run is worse than another",
        "predict replay --from-run tuesday --fit box --set max_seqs=8,12": "Predict settings that you have not tried",
        "clients --since 24h": "List who uses the server",
        "dashboard": "Explore the runs in a browser",
        "sql 'SELECT outcome, count(*) FROM requests GROUP BY ALL'": "Query the store",
    },
    "Keep runs in order": {
        "runs --tag build=41": "List the runs",
        "rename tuesday baseline": "Give a run another name",
        "tag baseline build=41": "Set or remove a run's tags",
        "note baseline 'raised max-num-seqs' --at +5m": "Put a note on a run's charts",
        "export baseline -o baseline.tgrun": "Write a run, or its requests, to a file",
        "delete baseline": "Delete runs for good",
    },
}
EXAMPLES = {example.split()[0]: f"tidegauge {example}" for examples in JOBS.values() for example in examples}
_NAME_COLUMNS = max(map(len, EXAMPLES)) + 2


class CommandsByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, examples in JOBS.items():
            with formatter.section(job):
                for example, purpose in examples.items():
                    formatter.write(f"  {example.split()[0]:{_NAME_COLUMNS}}{purpose}\n")
                    formatter.write(f"  {'':{_NAME_COLUMNS}}  tidegauge {example}\n")

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Typer would exit 1, which is a missed SLO
            drop_output()
            raise SystemExit(CLOSED_PIPE_STATUS) from None

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if command := super().get_command(ctx, cmd_name):
            command.epilog = f"\b\nExample: {EXAMPLES[cmd_name]}"  # the mark keeps it from being wrapped
        return command
