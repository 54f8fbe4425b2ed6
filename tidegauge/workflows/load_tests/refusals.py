"""Noticing that a server refuses every request, and saying what to change.

The start-up check asks for no completion, and some servers list their models to anyone, so a wrong key, model or path
shows only in the first replies.
"""

import math

from loadgen.target import Target, shown_url
from telemetry.errors import BadInput, suggestion
from telemetry.records import Request
from telemetry.wire.apis import api_named
from tidegauge.workflows.load_tests.planning import Planned

_WRONG_KEY = (401, 403)
_WRONG_PLACE = (404, 405)
_MOVED = (301, 302, 303, 307, 308)
_WRONG_FOR_THE_MODEL = (400, 422, 501)  # only where we chose the model, from several
_REFUSALS_TO_STOP = 3  # with no other outcome among them
_MOST_MODELS_NAMED = 5


class Refusals:
    def __init__(self, planned: Planned) -> None:
        self._planned, self._target = planned, planned.plan.target
        self._refused: list[Request] | None = []  # None once anything else has been seen

    def error_after(self, requests: list[Request], is_ending: bool) -> BadInput | None:
        if self._refused is None or not requests:
            return None
        if not all(map(self._is_hopeless, requests)):
            self._refused = None
            return None
        self._refused += requests
        if not is_ending and len(self._refused) < min(_REFUSALS_TO_STOP, self._planned.plan.requests or math.inf):
            return None
        first, self._refused = self._refused[0], None
        url = self._target.address(api_named(first.api).path) if first.api else self._target.url
        said = f"HTTP {first.http_status}: {first.error}"
        return BadInput(f"{shown_url(url)} refused every request ({said}). {self._advice(first.http_status)}")

    def _other_models(self) -> list[str]:
        return [] if self._planned.load.model else self._target.listed_models[1:]

    def _is_hopeless(self, request: Request) -> bool:
        if request.http_status in _WRONG_FOR_THE_MODEL:
            return bool(self._other_models()) and "context" not in (request.error or "")
        return request.http_status in (*_WRONG_KEY, *_WRONG_PLACE, *_MOVED)

    def _advice(self, status: int | None) -> str:
        if status in _WRONG_KEY:
            return self._target.key_advice()
        if status in _MOVED:
            return "Load does not follow a redirect. Give that address as --target."
        if self._target.is_unlisted:
            return f"Check --model. {unlisted_model(self._target, self._target.model)}"
        if others := self._other_models():
            named = ", ".join(others[:_MOST_MODELS_NAMED])
            return (
                f"It was asked for '{self._target.model}', the first that it lists. Try --model with another: {named}."
            )
        return "Check --target, --api and --model. A --target that ends in the API's path is posted to as it is."


def unlisted_model(target: Target, model: str | None) -> str:
    return f"The server does not list '{model}'. {suggestion(model or '', target.listed_models)}"
