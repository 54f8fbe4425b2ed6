"""Greenlets that are used again. A new one maps memory for its frames, which is much of what a short request costs."""

from collections.abc import Callable

import gevent
from gevent.hub import Waiter
from gevent.pool import Group


class SpareGreenlets:
    def __init__(self, group: Group) -> None:
        """Each is in `group` only while it has work."""
        self._group = group
        self._spare: list[tuple[gevent.Greenlet, Waiter[Callable[[], None]]]] = []

    def start(self, work: Callable[[], None]) -> None:
        if self._spare:
            greenlet, waiter = self._spare.pop()
            self._group.add(greenlet)
            gevent.get_hub().loop.run_callback(waiter.switch, work)
        else:
            self._group.spawn(self._keep_working, work)

    def dismiss(self) -> None:
        """End the idle greenlets. Those that are at work are left, and become spare when they finish."""
        spare, self._spare = self._spare, []
        gevent.killall([greenlet for greenlet, _ in spare], block=False)

    def _keep_working(self, work: Callable[[], None]) -> None:
        greenlet = gevent.getcurrent()
        while True:
            work()
            del work  # or an idle greenlet would keep its last user alive
            self._group.discard(greenlet)
            self._spare.append((greenlet, waiter := Waiter()))
            work = waiter.get()
