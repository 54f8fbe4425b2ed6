"""Prometheus's HTTP API, as far as a backfill needs it.

It asks for raw samples. A range query would repeat each one for five minutes, and so hide the gaps.
"""

import http.client
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import msgspec

from telemetry.errors import BadInput, CannotMeasure
from telemetry.plain_http import NoRedirects

T = TypeVar("T")
Labels = dict[str, str]
TOKEN_VARIABLES = ("TIDEGAUGE_PROMETHEUS_TOKEN", "PROMETHEUS_TOKEN")
TENANT_VARIABLE = "TIDEGAUGE_PROMETHEUS_TENANT"  # for Mimir, Cortex and Thanos
_TIMEOUT_S = 130  # past its own limit for a query
_MOST_REPLY_BYTES = 64 << 20
_LONGEST_PAGE_S = 10_800  # under its limit of 11,000 points for a series, even at one a second
_FIRST_PAGE_S = 900
_POINTS_A_PAGE = 200_000  # a page's span doubles for as long as the next would stay under this


class RawSeries(msgspec.Struct):
    metric: Labels
    values: list[tuple[float, str]] = []


class _Matrix(msgspec.Struct):
    result: list[RawSeries]


class _Reply(msgspec.Struct, Generic[T]):
    data: T
    warnings: list[str] = []


class _Refusal(msgspec.Struct):
    error: str


class _TooMuch(Exception):
    """The answer would be too large or too slow, so a shorter span may still work."""


def _from_environment(*variables: str) -> str:
    value = next(filter(None, map(os.environ.get, variables)), "").strip()
    if not (value.isascii() and value.isprintable()):
        raise BadInput(f"{variables[0]} holds a character that a header cannot. Set it to the value alone.")
    return value


class Prometheus:
    def __init__(self, url: str) -> None:
        self.url = re.sub(r"(/api/v1|/graph|/query)?/*$", "", url.partition("?")[0], count=1)
        self.warnings: dict[str, None] = {}  # that an answer may be partial
        self._token, self._tenant = _from_environment(*TOKEN_VARIABLES), _from_environment(TENANT_VARIABLE)
        self._opener = urllib.request.build_opener(NoRedirects, urllib.request.ProxyHandler({}))

    def series(self, selector: str, since_s: float, until_s: float) -> list[Labels]:
        try:
            return self._ask("series", list[Labels], {"match[]": selector, "start": since_s, "end": until_s})
        except _TooMuch as error:
            raise CannotMeasure(f"--prometheus: {self.url} has too much ({error}). Ask for less time.") from None

    def pages(self, selector: str, since_s: float, until_s: float) -> Iterator[tuple[float, list[RawSeries]]]:
        """Yields each page after the time that it reaches. A page that is too large is asked for in halves."""
        from_ms, until_ms = round(since_s * 1000) - 1, round(until_s * 1000)
        page_ms, longest_ms = _FIRST_PAGE_S * 1000, _LONGEST_PAGE_S * 1000
        while from_ms < until_ms:
            to_ms = min(from_ms + page_ms, until_ms)
            query = {"query": f"{selector}[{to_ms - from_ms}ms]", "time": f"{to_ms / 1000:.3f}"}
            try:
                page = self._ask("query", _Matrix, query).result
            except _TooMuch as error:
                if to_ms - from_ms <= 1000:
                    raise CannotMeasure(
                        f"--prometheus: {self.url} refuses even a second's samples ({error})."
                    ) from None
                page_ms = longest_ms = (to_ms - from_ms) // 2
                continue
            for series in page:  # before version 3 a range includes its start, which the last page had
                series.values = [point for point in series.values if round(point[0] * 1000) > from_ms]
            yield to_ms / 1000, page
            points = sum(len(series.values) for series in page)
            from_ms = to_ms
            if 2 * points < _POINTS_A_PAGE:
                page_ms = min(longest_ms, 2 * page_ms)

    def _ask(self, endpoint: str, shape: type[T], form: dict[str, Any]) -> T:
        request = urllib.request.Request(f"{self.url}/api/v1/{endpoint}", urlencode(form).encode())
        if self._token:
            has_scheme = self._token.startswith(("Bearer ", "Basic "))
            request.add_header("Authorization", self._token if has_scheme else f"Bearer {self._token}")
        if self._tenant:
            request.add_header("X-Scope-OrgID", self._tenant)
        try:
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                body = response.read(_MOST_REPLY_BYTES + 1)
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from None
        except (OSError, http.client.HTTPException) as error:
            why = getattr(error, "reason", None) or type(error).__name__
            raise CannotMeasure(f"--prometheus: cannot reach {self.url} ({why}). Nothing was imported.") from None
        if len(body) > _MOST_REPLY_BYTES:
            raise _TooMuch(f"over {_MOST_REPLY_BYTES >> 20} MiB")
        try:
            reply: _Reply[T] = msgspec.json.decode(body, type=_Reply[shape])  # type: ignore[valid-type]
        except (ValueError, RecursionError):
            raise self._not_prometheus("its reply is not the API's") from None
        self.warnings |= dict.fromkeys(map(self._without_token, reply.warnings))
        return reply.data

    def _without_token(self, said: str) -> str:
        return (said.replace(self._token, "...") if self._token else said)[:200]

    def _refusal(self, error: urllib.error.HTTPError) -> Exception:
        if error.code in (401, 403):
            if b"no org id" in error.read(1 << 16).lower():
                return BadInput(f"--prometheus: {self.url} serves several tenants. Put yours in {TENANT_VARIABLE}.")
            advice = "Check the token in" if self._token else "Put its token in"
            return BadInput(f"--prometheus: {self.url} answered {error.code}. {advice} {TOKEN_VARIABLES[0]}.")
        try:
            why = msgspec.json.decode(error.read(1 << 16), type=_Refusal).error
        except (ValueError, OSError, http.client.HTTPException):
            if error.code < 500:
                return self._not_prometheus(f"HTTP {error.code}")
            why = f"HTTP {error.code}"
        why = self._without_token(why)
        if any(words in why for words in ("too many", "exceed", "timed out")):
            return _TooMuch(why)
        return CannotMeasure(f"--prometheus: {self.url} refused the query ({why}). Nothing was imported.")

    def _not_prometheus(self, sign: str) -> BadInput:
        return BadInput(
            f"--prometheus: {self.url} is not a Prometheus server ({sign}). Give its URL, as in http://host:9090."
        )
