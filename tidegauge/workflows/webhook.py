"""Where news is sent: any URL that takes JSON, or a chat service by way of Apprise. A webhook's URL is a secret."""

import json
import logging
import os
import re
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from telemetry.errors import BadInput, CannotMeasure

TIMEOUT_S = 10
# Addresses copied from these services refuse our JSON. Slack's takes it as it is.
_NEEDS_OWN_FORM = re.compile(
    r"https://([\w.-]+\.)?(discord(app)?\.com|ntfy\.sh|webhook\.office\.com|logic\.azure\.com|powerplatform\.com)[:/]"
)
_MOST_CHAT_CHARS = 1900


class Webhook:
    def __init__(self, variable: str, flag: str) -> None:
        self._url = os.environ.get(variable, "").strip()
        is_plain = self._url.startswith(("http://", "https://")) and not _NEEDS_OWN_FORM.match(self._url)
        self._service = None if is_plain or "://" not in self._url else _chat_service(self._url)
        if not is_plain and self._service is None:
            raise BadInput(
                f"{flag} must name an environment variable that holds an http(s) URL, or one of Apprise's, "
                "such as ntfy://HOST/TOPIC."
            )

    def send(self, text: str, fields: Mapping[str, object]) -> None:
        """A chat service gets only the text. Raises CannotMeasure, whose message never holds the URL."""
        if self._service:
            # A client's own words must not call everybody, or become a link that hides its address.
            inert = text.replace("@", "@\u200b").replace("](", "] (")
            if not self._service.notify(inert[:_MOST_CHAT_CHARS], body_format="text"):
                raise CannotMeasure("The webhook failed (the service refused it, or could not be reached).")
            return
        # Chat services read <...> as links and mentions.
        safe = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        headers = {"Content-Type": "application/json", "User-Agent": "tidegauge"}
        try:
            request = urllib.request.Request(self._url, json.dumps({"text": safe, **fields}).encode(), headers)
            urllib.request.urlopen(request, timeout=TIMEOUT_S).close()
        except (OSError, ValueError, HTTPException) as error:
            raise CannotMeasure(f"The webhook failed ({getattr(error, 'code', type(error).__name__)}).") from None


def _chat_service(url: str) -> Any | None:
    import apprise  # slow to import

    logging.getLogger("apprise").disabled = True  # its messages quote the URL
    service = apprise.Apprise()
    return service if service.add(url) else None
