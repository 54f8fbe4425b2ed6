"""Sends alerts to a webhook from a thread, which keeps their order and holds nothing up."""

import queue
import threading
import time
from collections.abc import Mapping

from reports.render.console import warn
from telemetry.errors import CannotMeasure
from tidegauge.workflows.webhook import Webhook

_RETRY_AFTER_S = (0, 2, 10, 60)
_LAST_SEND_S = 12


class Outbox:
    def __init__(self, webhook_env: str | None) -> None:
        """With no variable named, nothing is sent."""
        self._webhook = Webhook(webhook_env, "--webhook-env") if webhook_env else None
        self._waiting: queue.SimpleQueue[tuple[str, Mapping[str, object]] | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)
        self._sender.start()

    def send(self, text: str, fields: Mapping[str, object]) -> None:
        self._waiting.put((text, fields))

    def close(self) -> None:
        """Waits a while for what is left."""
        self._waiting.put(None)
        self._sender.join(_LAST_SEND_S)

    def _keep_sending(self) -> None:
        while message := self._waiting.get():
            if self._webhook:
                _send(self._webhook, *message)


def _send(webhook: Webhook, text: str, fields: Mapping[str, object]) -> None:
    for wait_s in _RETRY_AFTER_S:
        time.sleep(wait_s)
        try:
            return webhook.send([text], fields)
        except CannotMeasure as error:
            warn(f"{error} {'The alert is given up.' if wait_s == _RETRY_AFTER_S[-1] else 'It will be tried again.'}")
    return None
