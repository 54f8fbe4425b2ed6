"""The check before a run: is the target there, and what does it serve? It asks for no completion."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any
from urllib.parse import urljoin

import aiohttp
import msgspec

from loadgen.target import Target, shown_url
from loadgen.traffic.calibration import Calibration
from loadgen.traffic.prose import prose
from telemetry.errors import BadInput, CannotMeasure, TidegaugeError
from telemetry.records import ServerProtocol
from telemetry.scrape.scraper import replicas_facts
from telemetry.scrape.server_facts import read_facts
from telemetry.serving import SIMULATED_HEADER, read_body
from telemetry.wire.fpga import parse_frame
from telemetry.wire.http_reply import error_message

TIMEOUT_S = 8.0
_NO_LIST_ADVICE = "; for a gateway without that list, give --model"
_MOST_CONTEXT_TOKENS = 2**31
_MOST_LISTED_MODELS = 200
_CALIBRATION_TIMEOUT_S = 2
_LOCAL_PROBE_PIECES = 5000
_PROBE_PIECES = (40, 1200)  # a short prompt and a long one, to tell the chat template's tokens from the text's


def preflight(target: Target, replicas: Sequence[str] = (), replica_key: str | None = None) -> None:
    """Fill in what the target says of itself. A proxy would pass us to only one replica, so each is asked directly."""
    asyncio.run(check_target(target, replicas, replica_key))


def calibrate_locally(target: Target, tokenizer_file: str) -> None:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise BadInput("--tokenizer needs an extra: run pip install '.[tokenizer]' in the tidegauge folder.") from None
    try:
        tokenizer = Tokenizer.from_file(tokenizer_file)
    except Exception as error:  # the library raises nothing narrower
        raise BadInput(f"--tokenizer: cannot read {tokenizer_file} ({error}). Give a tokenizer.json.") from None
    tokenizer.truncation = tokenizer.padding = None
    ratio = len(tokenizer.compile().encode(prose("probe", _LOCAL_PROBE_PIECES)).ids) / _LOCAL_PROBE_PIECES
    target.calibration = Calibration(tokens_per_piece=ratio, template_tokens=target.calibration.template_tokens)


async def check_target(target: Target, replicas: Sequence[str] = (), replica_key: str | None = None) -> None:
    url = shown_url(target.url)
    connector = aiohttp.TCPConnector(ssl=target.tls_context() or True)
    async with aiohttp.ClientSession(connector=connector, headers=target.sent_headers()) as session:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                check = _check_fpga if target.protocol == ServerProtocol.FPGA else _check_openai
                await check(session, target, url)
        except TimeoutError:
            raise CannotMeasure(f"{url} did not answer within {TIMEOUT_S:g} s. Check that the server is up.") from None
        except aiohttp.ClientConnectorCertificateError as error:
            why = getattr(error.certificate_error, "verify_message", "").rstrip(".")
            advice = _certificate_advice(why, target)
            raise CannotMeasure(f"The certificate of {url} is not trusted ({why}). {advice}") from None
        except aiohttp.ClientSSLError:
            raise CannotMeasure(f"{url} does not speak TLS. Try http:// or ws://.") from None
        except aiohttp.ClientConnectorError as error:
            why = "connection refused" if isinstance(error.os_error, ConnectionRefusedError) else error.strerror
            raise CannotMeasure(f"Cannot reach {url}: {why}. Check the address, and that the server is up.") from None
        except (aiohttp.ClientError, OSError):
            raise CannotMeasure(f"{url} does not answer in HTTP. Check the port and the URL's scheme.") from None
        if target.protocol == ServerProtocol.OPENAI:
            await asyncio.gather(
                _try_to_calibrate(session, target), _learn_facts(session, target, replicas, replica_key)
            )


def _certificate_advice(why: str, target: Target) -> str:
    if "mismatch" in why:
        return (
            "Put a name that is on the certificate in --target, or make one for this address. "
            "'openssl x509 -noout -subject -ext subjectAltName -in FILE' shows its names."
        )
    if "expired" in why or "not yet valid" in why:
        return "Renew it, or check this machine's clock."
    if target.ca_pem:
        return "It was not signed by the CA in --ca-cert. Give the right one, with any intermediate certificates."
    return "Give its CA with --ca-cert."


async def _learn_facts(
    session: aiohttp.ClientSession, target: Target, replicas: Sequence[str], key: str | None
) -> None:
    if replicas:
        facts = await replicas_facts(replicas, target.tls_context() or True, key, target.model)
    else:
        base_url = target.address("/").partition("?")[0].rstrip("/")
        facts = await read_facts(session, {base_url: {}}, target.model)
    target.facts = {name: target.scrub(value) for name, value in facts.items()}
    # llama.cpp's list of models gives the context that its slots share, and this fact gives one slot's.
    context = target.facts.get("context", "")
    if context.isdecimal() and 0 < int(context) < _MOST_CONTEXT_TOKENS:
        target.context_tokens = int(context)


async def _try_to_calibrate(session: aiohttp.ClientSession, target: Target) -> None:
    """A failure is ignored, since the token counts of the run's own requests calibrate our prose too."""
    if target.api.has_chat_template:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_CALIBRATION_TIMEOUT_S):
                await asyncio.gather(
                    *(_calibrate(session, target, model) for model in {target.model, *target.other_models})
                )


async def _check_fpga(session: aiohttp.ClientSession, target: Target, url: str) -> None:
    try:
        socket = await session.ws_connect(target.url, timeout=aiohttp.ClientWSTimeout(ws_close=0.5))
    except aiohttp.WSServerHandshakeError as error:
        if error.status in (401, 403):
            raise BadInput(f"{url} refused us (HTTP {error.status}). Send its credentials with --header.") from None
        advice = "It is at capacity or down." if error.status >= 500 else "For an OpenAI server, use http://."
        raise CannotMeasure(f"{url} refused the WebSocket (HTTP {error.status}). {advice}") from None
    async with socket:
        try:
            message = await socket.receive(timeout=TIMEOUT_S / 2)
        except TimeoutError:
            message = None
        if not message or message.type != aiohttp.WSMsgType.TEXT or parse_frame(message.data).type != "hello":
            raise CannotMeasure(f"{url} is a WebSocket but not the FPGA chat server: it sent no 'hello'.")
        target.simulated = "simulated" in json.loads(message.data)


async def _check_openai(session: aiohttp.ClientSession, target: Target, url: str) -> None:
    async with session.get(target.address("/v1/models"), allow_redirects=False) as response:
        body, status = await read_body(response), response.status
        target.simulated = SIMULATED_HEADER in response.headers
    if 300 <= status < 400 and (location := response.headers.get("Location")):
        moved = shown_url(urljoin(target.address("/v1/models"), location)).removesuffix("/models").removesuffix("/v1")
        raise CannotMeasure(f"{url} has moved (HTTP {status}), and load does not follow. Use --target {moved}")
    said = f"HTTP {status}: {target.scrub(error_message(body))[:120]}".rstrip(": .")
    if status in (401, 403):
        raise BadInput(f"{url} refused the API key ({said}). {target.key_advice()}")
    if status >= 500:
        raise CannotMeasure(f"{url} is not ready ({said}). Wait until a model is loaded.")
    if 400 <= status < 500 and target.model:
        return  # some gateways list no models
    listed = _json(body).get("data", False)
    listed = [] if listed is None else listed  # as Ollama writes an empty list
    if status != 200 or not isinstance(listed, list):
        raise CannotMeasure(
            f"{url} does not look like an OpenAI-compatible server: /v1/models gave no model list ({said}). "
            f"Check the URL. For the FPGA server use ws://{'' if target.model else _NO_LIST_ADVICE}."
        )
    _learn_models(target, listed, url)


def _learn_models(target: Target, listed: list[Any], url: str) -> None:
    """Choose a model if none was named, and note what the server's list says of each one that we will ask for."""
    models = {model["id"]: model for model in listed if isinstance(model, dict) and isinstance(model.get("id"), str)}
    if not models and not target.model:
        raise CannotMeasure(f"{url} lists no models. Load one, or name it with --model.")
    target.model = target.model or next(iter(models))
    target.listed_models = list(models)[:_MOST_LISTED_MODELS]
    # Strict servers refuse an option that they do not know.
    target.continuous_usage = _find_model(models, target.model).get("owned_by") in ("vllm", "sglang")
    for name in (target.model, *target.other_models):
        model, learnt = _find_model(models, name), target.about(name)
        meta = model.get("meta")
        context = model.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
        learnt.context_tokens = context if isinstance(context, int) and 0 < context < _MOST_CONTEXT_TOKENS else None
        learnt.is_unlisted = bool(models and not model)


def _find_model(models: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    model = models.get(name) or models.get(f"{name}:latest")
    return model or next((listed for listed in models.values() if name in _aliases(listed)), {})


def _aliases(model: dict[str, Any]) -> list[object]:
    aliases = model.get("aliases")
    return aliases if isinstance(aliases, list) else []


async def _calibrate(session: aiohttp.ClientSession, target: Target, model: str | None) -> None:
    """vLLM counts messages with their template. llama.cpp counts text, and applies the template separately."""

    async def post(endpoint: str, **body: Any) -> dict[str, Any]:
        async with session.post(target.address(endpoint), json=body, allow_redirects=False) as response:
            return _json(await read_body(response)) if response.status == 200 else {}

    for pieces in _PROBE_PIECES:
        messages = [{"role": "user", "content": prose("probe", pieces)}]
        counted = await post("/tokenize", model=model, messages=messages)
        if counted.get("tokens") == []:
            prompt = (await post("/apply-template", messages=messages)).get("prompt")
            counted = await post("/tokenize", content=prompt, add_special=True) if prompt else {}
        tokens = counted.get("tokens")
        count = counted.get("count") or (len(tokens) if isinstance(tokens, list) else None)
        if not isinstance(count, int):
            return
        target.about(model).calibration.observe(pieces, count, "/tokenize")


def _json(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


# Plain Locust's process cannot run aiohttp, so it runs this module as a child. The child reads a Target as JSON, and
# writes either the completed Target or an error.
if __name__ == "__main__":
    checked = msgspec.json.decode(sys.stdin.buffer.read(), type=Target)
    try:
        preflight(checked)
    except TidegaugeError as failure:
        print(json.dumps(str(failure)))
        sys.exit(failure.exit_code)
    sys.stdout.buffer.write(msgspec.json.encode(checked))
