"""A replica's /health, asked beside its readings so that a slow answer holds none of them up.

SGLang's /health sends a request through its engine, and a long prompt keeps that waiting. So it is asked seldom, and
any server's silence there says nothing for as long as its /metrics answers. LiteLLM's /health calls every model, so
it is not asked of a URL that answers as no model server does.
"""

import asyncio
import contextlib
import math
import re
import time
from http import HTTPStatus

import aiohttp

_TIMEOUT = aiohttp.ClientTimeout(total=25, sock_connect=2.5)  # SGLang gives up after 20 s
_QUICK_ANSWER_S = 0.5  # an answer within this belongs to the reading that asked
_ASKS_ITS_ENGINE = re.compile(r"^sglang[:_]", re.MULTILINE)  # the /metrics of a server whose /health is costly
_ENGINE_CHECK_EVERY_S = 30  # how often such a server is asked while it is healthy
_NOT_A_MODEL_SERVER = re.compile(r"no known metrics|HTTP (3..|404)")  # llama.cpp without --metrics answers 501


class HealthProbe:
    def __init__(self, session: aiohttp.ClientSession, url: str, headers: dict[str, str]) -> None:
        self._session, self._url, self._headers = session, url, headers
        self._asking: asyncio.Task[bool | None] | None = None
        self._answer: bool | None = None
        self._asked_s = -math.inf
        self._has_had_metrics = False

    async def verdict(self, metrics: str, metrics_error: str | None) -> bool | None:
        """For one reading. None where nothing is known."""
        self._has_had_metrics |= metrics_error is None
        if not self._has_had_metrics and _NOT_A_MODEL_SERVER.fullmatch(metrics_error or ""):
            return None
        is_due = time.monotonic() - self._asked_s >= _ENGINE_CHECK_EVERY_S
        if self._asking is None and (is_due or not self._answer or not _ASKS_ITS_ENGINE.search(metrics)):
            self._asking, self._asked_s = asyncio.create_task(self._ask()), time.monotonic()
            await asyncio.wait([self._asking], timeout=_QUICK_ANSWER_S)
        if self._asking and not self._asking.done():
            return False if metrics_error in ("timeout", "no connection") else None
        if self._asking:
            self._answer = self._asking.result()
            self._asking = None
        return self._answer

    async def _ask(self) -> bool | None:
        try:
            async with self._session.get(
                self._url, headers=self._headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                if response.status == HTTPStatus.OK:
                    return True
                # A 404 or a 401 says nothing of its health.
                return False if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR else None
        except TimeoutError:
            return None
        except (aiohttp.ClientError, OSError):
            return False

    async def close(self) -> None:
        if self._asking:
            self._asking.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._asking
