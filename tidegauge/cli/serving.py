"""Commands that listen on a port."""

from pathlib import Path
from typing import Annotated, Any

import typer

from telemetry.units import parse_duration_s
from tidegauge.cli.options import STORE, Host, Json, Port, Store, flag, takes_load
from tidegauge.load import Load

app = typer.Typer()
sim = typer.Typer(help="Run a simulated server, to practise on.", no_args_is_help=True)
app.add_typer(sim, name="sim")

Speed = Annotated[float, typer.Option(help="Generate this many times faster.", min=0.001, max=1e6, metavar="X")]
LogDir = Annotated[Path | None, flag("Write logs here, in the real formats.", "FOLDER")]


def _count(text: str, least: int = 1, most: int = 10**9) -> Any:
    return typer.Option(help=text, min=least, max=most, metavar="N")


def _faults(kinds: str) -> Any:
    return flag(f"{kinds}. Repeatable.", "KIND@AT+FOR")


def _serve(options: Any, as_json: bool) -> None:
    import json

    import msgspec

    from loadgen.sim.addresses import Addresses
    from loadgen.sim.host import serve

    def announce(addresses: Addresses) -> None:
        replicas = "".join(f" --replica {url}" for url in addresses.replicas)
        hint = f"Simulating. Load it with: --target {addresses.target}{replicas}\nCtrl-C stops it."
        print(json.dumps(msgspec.to_builtins(addresses)) if as_json else hint, flush=True)

    serve(options, announce)


@sim.command()
def fpga(
    port: Port = 8090,
    host: Host = "127.0.0.1",
    speed: Speed = 1.0,
    reply_chars: Annotated[int, _count("The length of every reply.", 2, 100_000)] = 100,
    chars_per_s: Annotated[int, _count("The board's speed.")] = 21_300,
    max_clients: Annotated[int | None, _count("Refuse connections beyond this many.", 0)] = None,
    rollup: Annotated[str, flag("The window of the rollup log.", "TIME")] = "60s",
    fault: Annotated[
        list[str] | None, _faults("rotation, failed-rotation or dead-board, as in rotation@60s+25s")
    ] = None,
    log_dir: LogDir = None,
    as_json: Json = False,
) -> None:
    """The FPGA chat server, on a WebSocket."""
    from loadgen.sim.fpga import FpgaOptions

    rollup_s = parse_duration_s(rollup, "--rollup")
    _serve(
        FpgaOptions(host, port, speed, reply_chars, chars_per_s, max_clients, rollup_s, fault or [], log_dir), as_json
    )


@sim.command()
def gb10(
    port: Port = 8000,
    host: Host = "127.0.0.1",
    speed: Speed = 1.0,
    replicas: Annotated[int, _count("Copies of the model, on the ports after --port.", 1, 64)] = 2,
    max_sequences: Annotated[int, _count("Requests that a copy runs at once.")] = 12,
    kv_tokens: Annotated[int | None, _count("Each copy's KV cache (760,000 and 1,080,000).")] = None,
    context_tokens: Annotated[int, _count("The model's context.", 1, 10**7)] = 262_144,
    tool_accuracy: Annotated[
        float,
        typer.Option(help="The share of tool calls that are right; at 0 it makes none.", min=0, max=1, metavar="SHARE"),
    ] = 0.86,
    max_fails: Annotated[int, _count("As in nginx.", 0)] = 3,
    fail_timeout: Annotated[str, flag("As in nginx.", "TIME")] = "30s",
    fault: Annotated[
        list[str] | None,
        _faults("death, slow-start, restart-loop, low-memory, slow, stuck-clock or garble, as in death:0@10s+20s"),
    ] = None,
    log_dir: LogDir = None,
    as_json: Json = False,
) -> None:
    """vLLM-like replicas behind a least-connections proxy."""
    from loadgen.sim.gb10 import Gb10Options

    options = Gb10Options(
        host, port, speed, replicas, max_sequences, kv_tokens, context_tokens, tool_accuracy, max_fails,
        parse_duration_s(fail_timeout, "--fail-timeout"), fault or [], log_dir,
    )  # fmt: skip
    _serve(options, as_json)


@app.command()
@takes_load(scenario="synthetic", target="")
def ui(
    load: Load,
    port: Port = 8089,
    host: Host = "127.0.0.1",
    dashboard_port: Annotated[
        int, typer.Option(help="The dashboard's port; by default a free one.", min=0, max=65535, metavar="N")
    ] = 0,
    store: Store = STORE,
) -> None:
    """Locust's web UI, with LLM figures, and the dashboard beside it."""
    from tidegauge.workflows.ui.server import serve_ui

    serve_ui(load, store, host, port, dashboard_port)


@app.command()
def dashboard(port: Port = 8088, host: Host = "127.0.0.1", store: Store = STORE) -> None:
    """A read-only site over the store, with /metrics for live runs."""
    from dashboards.site.app import serve_dashboard
    from telemetry.store.access import check_store
    from tidegauge.workflows.ui.dashboard import answer_what_if

    if store.exists():
        check_store(store)
    serve_dashboard(
        store, host, port, answer_what_if, lambda bound: print(f"Dashboard: http://{host}:{bound}", flush=True)
    )
