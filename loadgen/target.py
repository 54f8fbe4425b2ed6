"""The server under test, and how to speak to it."""

import json
import os
import re
import ssl
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

import msgspec

from loadgen.traffic.calibration import Calibration
from telemetry.errors import BadInput
from telemetry.records import ServerProtocol
from telemetry.wire.api import Api
from telemetry.wire.apis import DEFAULT_API, api_ending, api_named

# No other variable is read unasked. A key that was set for some other service must never reach a target.
API_KEY_VARIABLE = "TIDEGAUGE_API_KEY"
DEFAULT_TIMEOUT_S = {ServerProtocol.OPENAI: 60.0, ServerProtocol.FPGA: 15.0}
_PROTOCOLS = {
    "http": ServerProtocol.OPENAI,
    "https": ServerProtocol.OPENAI,
    "ws": ServerProtocol.FPGA,
    "wss": ServerProtocol.FPGA,
}
_SHORTEST_SECRET_CHARS = 6  # anything shorter would match ordinary words
_SECRET_NAME = re.compile(r"(key|token)$|secret|passw|auth|credential|cookie", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def parse_url(url: str, flag: str = "--target", key_variable: str = API_KEY_VARIABLE) -> SplitResult:
    if re.match(r"[^/]*//[^/]*@", url):
        raise BadInput(f"{flag} holds a password. Put the key in {key_variable} instead.")
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in _PROTOCOLS and parts.hostname and parts.port != 0 and not re.search(r"\s", url.strip())
        (parts.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid:
        raise BadInput(f"{flag}: '{url.split('?')[0]}' is not a URL. Write it like http://HOST:8000 or ws://HOST:8090.")
    return parts


def shown_url(url: str) -> str:
    """Without its user, password and query, which may hold a key."""
    # A password may hold a slash or a question mark, though it should not.
    return re.sub(r"^(\w+://)?(?:[^/?:]*:(?!\d+[/?]|//).*|[^/?]*)@", r"\1", url.strip()).split("?")[0].rstrip("/")


def without_secrets(value: Any) -> Any:
    """A JSON value, less whatever stands under a secret's name."""
    if isinstance(value, dict):
        return {key: "[not stored]" if _SECRET_NAME.search(key) else without_secrets(value[key]) for key in value}
    return list(map(without_secrets, value)) if isinstance(value, list) else value


def _secrets_in(value: Any, is_secret: bool = False) -> list[str]:
    if isinstance(value, dict):
        return [s for key in value for s in _secrets_in(value[key], is_secret or bool(_SECRET_NAME.search(key)))]
    if isinstance(value, list):
        return [secret for item in value for secret in _secrets_in(item, is_secret)]
    if not is_secret:
        return []
    return [str(value), *str(value).split()[-1:]]  # the last word may be echoed alone, as the KEY of "Bearer KEY"


class OtherModel(msgspec.Struct):
    """What is learnt of a model that some of the traffic asks for in place of the target's own."""

    context_tokens: int | None = None
    is_unlisted: bool = False
    calibration: Calibration = msgspec.field(default_factory=Calibration)


class Target(msgspec.Struct, kw_only=True):
    """Holds no secret: each process reads keys, and `${NAME}` in headers, from its own environment."""

    url: str
    timeout_s: float
    max_time_s: float = 1800
    model: str | None = None
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}
    ca_pem: str | None = None
    api_key_variable: str | None = None
    is_replica: bool = False  # behind the target, so the key in API_KEY_VARIABLE is not for it
    backend_header: str | None = None
    api_name: str | None = None
    stream: bool = True
    # Learnt at start-up
    simulated: bool = False
    continuous_usage: bool = False
    context_tokens: int | None = None  # what one request may fill
    facts: dict[str, str] = {}  # see `scrape/server_facts.py`
    listed_models: list[str] = []
    is_unlisted: bool = False  # a server may still know the model, by a name that it does not list
    calibration: Calibration = msgspec.field(default_factory=Calibration)
    other_models: dict[str, OtherModel] = {}
    replayed_as: dict[str, str] = {}  # for each model of a recording, the one to ask for

    def about(self, model: str | None) -> "Target | OtherModel":
        """What has been learnt of a model. The target itself holds that for its own model."""
        if model is None or model == self.model:
            return self
        return self.other_models.setdefault(model, OtherModel())

    @property
    def protocol(self) -> ServerProtocol:
        return protocol_of(self.url)

    @property
    def api(self) -> Api:
        """The one that was named, or else the one that the URL ends in."""
        if self.api_name:
            return api_named(self.api_name)
        return api_ending(parse_url(self.url).path) or DEFAULT_API

    def path(self, endpoint: str) -> str:
        """An endpoint such as `/v1/models`. If the URL ends in an API's path, whatever precedes that stands for /v1."""
        parts = parse_url(self.url)
        path, api = parts.path.rstrip("/"), api_ending(parts.path)
        stem = path.removesuffix(api.ending) if api else path
        v1_path = stem if api and api.is_versioned else stem.removesuffix("/v1") + "/v1"
        if endpoint.startswith("/v1/"):
            whole = v1_path + endpoint.removeprefix("/v1")
        else:
            whole = v1_path.removesuffix("/v1") + endpoint
        return quote(whole + (f"?{parts.query}" if parts.query else ""), safe="/?&=%:@+,;")

    def address(self, endpoint: str) -> str:
        parts = parse_url(self.url)
        return f"{parts.scheme}://{parts.netloc}{self.path(endpoint)}"

    def tls_context(self) -> ssl.SSLContext | None:
        if parse_url(self.url).scheme not in ("https", "wss"):
            return None
        try:
            return ssl.create_default_context(cadata=self.ca_pem)
        except (ssl.SSLError, ValueError, TypeError):
            raise BadInput("--ca-cert: the file holds no certificate. Give the CA's certificate in PEM form.") from None

    def api_key(self) -> str | None:
        if self.api_key_variable:
            return _environment(self.api_key_variable, "--api-key-env")
        if not self.is_replica and self.protocol == ServerProtocol.OPENAI and os.environ.get(API_KEY_VARIABLE):
            return _environment(API_KEY_VARIABLE, "The API key")
        return None

    def key_advice(self) -> str:
        """What the user should do about a server that has refused our key."""
        if self.is_replica:
            return "Name the variable that holds the replicas' key with --replica-key-env."
        sent = "No key was sent."
        if self.api_key():
            sent = f"The key in {self.api_key_variable or API_KEY_VARIABLE} was sent."
        return (
            f"{sent} Put the right key in {API_KEY_VARIABLE}, or name the variable that holds it, "
            "as in --api-key-env OPENAI_API_KEY."
        )

    def sent_headers(self, api: Api | None = None) -> dict[str, str]:
        api = api or self.api
        headers = {"User-Agent": "tidegauge", **api.headers}
        if key := self.api_key():
            headers |= api.key_headers(key)
        for name, value in self.headers.items():
            name = next((known for known in headers if known.lower() == name.lower()), name)
            headers[name] = _VARIABLE.sub(lambda found: _environment(found[1], "--header"), value)
        return headers

    def scrub(self, text: str) -> str:
        """The text with our secrets blanked out, since servers echo keys in their errors."""
        variables = [name for value in self.headers.values() for name in _VARIABLE.findall(value)]
        secrets = [
            self.api_key(),
            *map(os.environ.get, variables),
            *(v.split()[-1] for v in self.headers.values() if v),
            *_secrets_in(self.extra_body),
            parse_url(self.url).query,
        ]
        for secret in secrets:
            if secret and len(secret) >= _SHORTEST_SECRET_CHARS:
                json_escaped = json.dumps(secret)[1:-1]
                text = _blanked(_blanked(text, secret), json_escaped)
        return text


def _blanked(text: str, secret: str) -> str:
    """A long error may have been cut in the middle of the secret, so its start is also blanked at the text's end."""
    text = text.replace(secret, "[secret]")
    for chars in range(len(secret), _SHORTEST_SECRET_CHARS - 1, -1):
        if text.endswith(secret[:chars]):
            return f"{text[:-chars]}[secret]"
    return text


def protocol_of(url: str) -> ServerProtocol:
    return _PROTOCOLS[parse_url(url).scheme]


def parse_header(text: str) -> tuple[str, str]:
    form = re.fullmatch(r"([\w!#$%&'*+.^`|~-]+)\s*[:=]([\t -~]*)", text, re.ASCII)
    if form is None:
        raise BadInput("--header: write it as 'Name: value', on one line, in ASCII.")
    if form[1].lower() in ("content-length", "transfer-encoding", "x-request-id"):
        raise BadInput(f"--header: tidegauge sets {form[1]} itself. Leave it out.")
    return form[1], form[2].strip()


def replica_key(variable: str | None) -> str | None:
    return _environment(variable, "--replica-key-env") if variable else None


def _environment(name: str, flag: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value or not (value.isascii() and value.isprintable()):
        raise BadInput(f"{flag}: the environment variable must be set, to one line of ASCII ({name[:40]} is not).")
    return value
