"""Where news is sent: any URL that takes JSON, or a chat service by way of Apprise. A webhook's URL is a secret."""

import html
import json
import logging
import os
import re
import urllib.request
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from typing import Any

from reports.words import printable
from telemetry.errors import BadInput, CannotMeasure
from telemetry.plain_http import NoRedirects

TIMEOUT_S = 10
# Addresses copied from these services refuse our JSON. Slack's takes it as it is.
_NEEDS_OWN_FORM = re.compile(
    r"https://([\w.-]+\.)?(discord(app)?\.com|ntfy\.sh|chat\.googleapis\.com|logic\.azure\.com|powerplatform\.com)[:/]"
)
# Apprise knows only the plainest of a Discord webhook's addresses.
_DISCORD = re.compile(r"^https://(?:\w+\.)?discord(?:app)?\.com/api(?:/v\d+)?(/webhooks/\d+/[\w-]+)(?:/slack|/github)?")
_RETIRED_CONNECTOR = re.compile(r"https://[\w.-]*webhook\.office\.com[:/]")
_MOST_CHAT_CHARS = 1900
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Within a word, as in the name of a systemd unit, an @ calls nobody. Discord makes an exception for these two.
_MENTION = re.compile(r"(?<![^\W_])@|@(?=everyone|here)")


class Webhook:
    def __init__(self, variable: str, flag: str) -> None:
        self._url = _DISCORD.sub(r"https://discord.com/api\1", os.environ.get(variable, "").strip())
        if _RETIRED_CONNECTOR.match(self._url):
            raise BadInput(
                f"{flag} holds the address of an Office 365 connector, which Teams has retired. "
                "Make a webhook in Teams' Workflows, and give its address."
            )
        is_plain = self._url.startswith(("http://", "https://")) and not _NEEDS_OWN_FORM.match(self._url)
        self._service = None if is_plain or "://" not in self._url else _chat_service(self._url)
        if not is_plain and self._service is None:
            raise BadInput(
                f"{flag} must name an environment variable that holds an http(s) URL, or one of Apprise's, "
                "such as ntfy://HOST/TOPIC."
            )

    def send(self, lines: Sequence[str], fields: Mapping[str, object]) -> None:
        """A chat service gets only the lines. Raises CannotMeasure, whose message never holds the URL."""
        text = "\n".join(map(_sanitised, lines))
        if self._service:
            if not self._service.notify(text[:_MOST_CHAT_CHARS], body_format="text"):
                raise CannotMeasure("The webhook failed (the service refused it, or could not be reached).")
            return
        # Slack reads <...> as a link or a mention. Apprise escapes those itself.
        body = {"text": html.escape(text, quote=False)} | {
            name: _sanitised_field(value) for name, value in fields.items()
        }
        headers = {"Content-Type": "application/json", "User-Agent": "tidegauge"}
        try:
            request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
            urllib.request.build_opener(NoRedirects).open(request, timeout=TIMEOUT_S).close()
        except (OSError, ValueError, HTTPException) as error:
            raise CannotMeasure(f"The webhook failed ({getattr(error, 'code', type(error).__name__)}).") from None


def _sanitised(text: str) -> str:
    """Names and errors come from users and servers. They must not start a line, call anybody, or hide a link."""
    one_line = " ".join(printable(_COLOUR_CODE.sub("", text)).split())
    return _MENTION.sub("@\u200b", one_line).replace("](", "] (")


def _sanitised_field(value: object) -> object:
    if isinstance(value, list):
        return list(map(_sanitised_field, value))
    return _sanitised(value) if isinstance(value, str) else value


def _chat_service(url: str) -> Any | None:
    import apprise  # slow to import

    logging.getLogger("apprise").disabled = True  # its messages quote the URL
    service = apprise.Apprise()
    return service if service.add(url) else None
