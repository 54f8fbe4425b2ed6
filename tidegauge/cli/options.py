"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from telemetry.errors import BadInput
from tidegauge.cli import completion
from tidegauge.load import DEFAULT_STORE, Load

STORE = Path(DEFAULT_STORE)


def flag(text: str, metavar: str | None = None, *names: str) -> Any:
    completer = None
    if "--target" in names:
        completer = completion.targets
    elif metavar == "RUN":
        completer = completion.runs
    return typer.Option(*names, help=text, metavar=metavar, autocompletion=completer)


def run_argument(text: str, metavar: str = "RUN") -> Any:
    return typer.Argument(metavar=metavar, help=text, autocompletion=completion.runs)


def numbers(text: str | None, name: str) -> list[int]:
    try:
        return [] if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise BadInput(f"{name}: '{text}' is not a list of whole numbers, such as 1,4,16.") from None


Store = Annotated[Path, typer.Option(help="The DuckDB file.", metavar="FILE", envvar="TIDEGAUGE_STORE")]
Json = Annotated[bool, flag("Print one JSON value and nothing else.", None, "--json")]
RunName = Annotated[
    str | None, run_argument("An id or a name; by default the newest run that is not a prediction.", "[RUN]")
]
Since = Annotated[str | None, flag("From this time: ISO 8601 (UTC if no zone), +90s into the run, or 24h ago.", "TIME")]
Until = Annotated[str | None, flag("Up to this time.", "TIME")]
Html = Annotated[Path | None, flag("Also write a self-contained HTML page.", "FILE")]
Markdown = Annotated[Path | None, flag("Also write Markdown, with SVG charts beside it.", "FILE")]
Junit = Annotated[Path | None, flag("Also write the verdicts as JUnit XML.", "FILE")]
Host = Annotated[str, flag("The address to listen on.", "ADDRESS")]
Port = Annotated[int, typer.Option(help="The port to listen on; 0 takes a free one.", min=0, max=65535, metavar="N")]
KeepAddresses = Annotated[bool, flag("Store visitors' addresses, not salted hashes.", None, "--keep-addresses")]
Lasting = Annotated[str | None, flag("Stop after this long; by default, at Ctrl-C.", "TIME")]

_LOAD_HELP = {
    "target": (
        "The server: http(s):// speaks OpenAI's protocol, ws(s):// the FPGA's. Or its name in tidegauge.toml.",
        "URL",
    ),
    "users": ("Closed load: this many users, each waiting for its reply.", "N"),
    "rate": ("Open load: sessions started a second, whatever the server does.", "R"),
    "duration": ("How long to send, such as 30s or 5m.", "TIME"),
    "requests": ("Send exactly this many requests.", "N"),
    "arrivals": ("With --rate: poisson, constant or bursty.", "PATTERN"),
    "prompt_tokens": ("The length of each prompt (characters on the FPGA).", "N"),
    "output_tokens": ("The length of each reply.", "N"),
    "warmup": ("Leave this much of the start out of the figures.", "TIME"),
    "timeout": ("The longest silence on HTTP (60s), or the wait after Enter on the FPGA (15s).", "TIME"),
    "max_time": ("The longest that one reply may take in all.", "TIME"),
    "grace": ("How long open requests get at the end (15s; with --requests, --timeout plus 30s).", "TIME"),
    "seed": ("Repeat the same arrivals and sizes.", "N"),
    "slo": ("An objective such as 'ttft.p95<500ms', 'errors<1%' or 'throughput>100'. Repeatable.", "RULE"),
    "name": ("A name to call the run by.", "NAME"),
    "tag": ("A label kept with the run. Repeatable.", "KEY=VALUE"),
    "model": ("By default, the first that the server lists.", "NAME"),
    "header": ("An extra header; ${NAME} is read from the environment. Repeatable.", "'NAME: VALUE'"),
    "extra_body": ("Extra fields for each request's body; null removes one.", "JSON"),
    "ca_cert": ("Trust this CA certificate (PEM).", "FILE"),
    "api_key_env": ("The variable that holds the key (TIDEGAUGE_API_KEY).", "NAME"),
    "backend_header": ("The response header that names the replica (X-Upstream).", "NAME"),
    "tokenizer": ("Size prompts with this tokenizer.json, not by the server's count.", "FILE"),
    "keep_text": ("Store prompts, replies and tool calls' arguments.", None),
    "no_reply_checks": ("Do not look for flaws in what replies say. For a server with dummy weights.", None),
    "replica": ("Scrape this replica's own /metrics and /health. Repeatable.", "URL"),
    "node": ("Scrape this node_exporter for host memory. Repeatable.", "URL"),
    "gpu": ("Scrape this dcgm-exporter or nvidia_gpu_exporter, or 'local' for this machine. Repeatable.", "URL"),
    "trace": ("Replay this Mooncake, Azure, BurstGPT, Bailian, ShareGPT or WEKA file, or a folder of WEKA's.", "FILE"),
    "from_run": ("Replay this stored run.", "RUN"),
    "model_map": ("Replay one recorded model's requests to another. Repeatable.", "OLD=NEW"),
    "speed": ("Replay this many times faster.", "X"),
    "copies": ("Replay this many times the visitors.", "N"),
    "trace_from": ("Replay from this far into the trace.", "TIME"),
    "trace_to": ("Replay up to this far into the trace.", "TIME"),
    "loop": ("Start the trace again at its end.", None),
    "date_order": ("How to read a date such as 01/02/2026: dmy or mdy.", "ORDER"),
    "workers": ("Worker processes on this machine.", "N"),
    "remote_workers": ("Wait for this many 'tidegauge worker' processes.", "N"),
    "api": (
        "chat, completions, messages, responses, embeddings, ollama-chat or ollama-generate "
        "(chat, or the one that --target ends in).",
        "API",
    ),
    "no_stream": ("Ask for each reply whole. It then has no first-token time.", None),
    "replica_key_env": ("The variable that holds the key for the replicas' /metrics and /health.", "NAME"),
    "max_pause": ("Replay no pause within a session for longer than this (60s for WEKA's).", "TIME"),
    "locust_option": ("An option that the locustfile defines, without its dashes. Repeatable.", "NAME[=VALUE]"),
    "listen": ("Where remote workers connect (127.0.0.1:5557).", "HOST:PORT"),
}
SCENARIO_HELP = "synthetic, chat, agent, email-agent, short-agent, replay, a TOML file or a locustfile."


def _option(name: str) -> Any:
    return flag(*_LOAD_HELP[name], f"--{name.replace('_', '-')}")


Slos = Annotated[list[str] | None, _option("slo")]
Name = Annotated[str | None, _option("name")]
Tags = Annotated[list[str] | None, _option("tag")]
Replicas = Annotated[list[str] | None, _option("replica")]
ReplicaKeyEnv = Annotated[str | None, _option("replica_key_env")]
Nodes = Annotated[list[str] | None, _option("node")]
Gpus = Annotated[list[str] | None, _option("gpu")]
CaCert = Annotated[str | None, _option("ca_cert")]
KeepText = Annotated[bool, _option("keep_text")]
NoReplyChecks = Annotated[bool, _option("no_reply_checks")]
DateOrder = Annotated[str | None, _option("date_order")]

Command = Callable[..., None]


def all_but(kept: Sequence[str]) -> list[str]:
    """The fields of Load that a command leaves out, if it takes only those."""
    return [field.name for field in dataclasses.fields(Load) if field.name not in kept]


def _load_parameter(field: "dataclasses.Field[Any]", defaults: dict[str, Any]) -> inspect.Parameter:
    """The parameter from which Typer makes the option for one field of Load."""
    kind: Any = field.type
    default = defaults.get(field.name, field.default)
    if field.default_factory is list:
        kind, default = list[str] | None, None
    elif "str" in str(field.type):  # this includes a Duration, since Typer takes no union of two types
        kind = str | None
    if default is dataclasses.MISSING:
        default = inspect.Parameter.empty
    if field.name == "scenario":
        about = typer.Argument(metavar="SCENARIO", help=SCENARIO_HELP, autocompletion=completion.scenarios)
    else:
        about = _option(field.name)
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, about]
    )


def takes_load(*left_out: str, **defaults: Any) -> Callable[[Command], Command]:
    """Gives a command one option for each field of Load, and calls it with the Load as `load`."""

    def decorate(command: Command) -> Command:
        taken = (field for field in dataclasses.fields(Load) if field.name not in left_out)
        parameters = [_load_parameter(field, defaults) for field in taken]

        @functools.wraps(command)
        def with_load(**given: Any) -> None:
            fields = {parameter.name: given.pop(parameter.name) for parameter in parameters}
            command(Load(**defaults | {name: value for name, value in fields.items() if value is not None}), **given)

        own = [p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(command).parameters.values())[1:]]
        with_load.__signature__ = inspect.Signature([*parameters, *own])  # type: ignore[attr-defined]
        with_load.__annotations__ = {p.name: p.annotation for p in (*parameters, *own)}
        return with_load

    return decorate
