"""Starts and ends one worker's Locust users, to follow the plan.

Locust's own dispatcher sends each change once and cannot start users on a schedule. Here each worker
works out its share from the plan, so that a lost message changes nothing.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from random import Random
from time import monotonic

import gevent
from locust.exception import RescheduleTask, RescheduleTaskImmediately, StopUser
from locust.runners import Runner
from locust.user.task import LOCUST_STATE_RUNNING, DefaultTaskSet

from loadgen.read_pacing import ROUND_S, TURN_S
from loadgen.swarm.behaviours import mix_class, user_class
from loadgen.swarm.grid import GridUser
from loadgen.swarm.locustfile import locustfile_classes
from loadgen.swarm.read_batcher import read_batcher
from loadgen.swarm.replay import Replaying, TraceFeed, replay_class
from loadgen.swarm.spare_greenlets import SpareGreenlets
from loadgen.swarm.users import YIELD_S, RecordedUser
from loadgen.swarm.worker_run import WorkerRun
from loadgen.traffic.arrivals import Stage, arrival_times, deal, level_at, share_of
from loadgen.traffic.prose import TextKind, write_ahead
from telemetry.records import LoadModel

_SPAWNS_PER_TURN = 8  # so that starting many users does not keep the event loop from its sockets
_ARRIVALS_PER_ROUND = 16  # the most that get ready together
_STEADY_POLL_S = 0.05
_RAMP_POLL_S = 0.002  # while there are users still to start
_LAST_ARRIVAL_S = 0.05  # for a trace's last request to be sent before the run stops


class Driver:
    def __init__(self, runner: Runner, worker_run: WorkerRun) -> None:
        self._runner, self._worker_run, plan = runner, worker_run, worker_run.plan
        self.feed = TraceFeed(worker_run) if plan.trace else None
        self._classes = self._user_classes()
        runner.environment.user_classes = list(self._classes)
        self._users: list[RecordedUser] = []
        self._times_filled: Counter[int] = Counter()
        self._class_of_place: list[int] = []
        self._class_order = self._deal()
        self._pacer: gevent.Greenlet | None = None
        self._left_in_round, self._round_ends_s = 0, 0.0
        self._spare_greenlets = SpareGreenlets(runner.user_greenlets)
        for kind in {TextKind.PROSE, *(traffic.text for traffic in worker_run.plan.scenario.mix)}:
            write_ahead(kind)

    def _user_classes(self) -> list[type[RecordedUser]]:
        plan, protocol = self._worker_run.plan, self._worker_run.target.protocol
        if plan.locustfile:
            return locustfile_classes(self._runner.environment, plan)
        if plan.grid:
            return [GridUser]
        if self.feed:
            return [replay_class(self.feed, protocol)]
        kinds = [user_class(traffic, protocol, number) for number, traffic in enumerate(plan.scenario.mix)]
        return [mix_class(kinds)] if plan.model is LoadModel.USERS else kinds

    def follow(self, stages: list[Stage], from_s: float, level_number: int) -> None:
        self.halt()
        pace = {
            LoadModel.USERS: self._hold_users,
            LoadModel.RATE: self._send_arrivals,
            LoadModel.TRACE: self._send_trace,
        }
        self._pacer = gevent.spawn(pace[self._worker_run.plan.model], stages, from_s, level_number)

    def halt(self) -> None:
        if self._pacer:
            self._pacer.kill(block=False)
        self._spare_greenlets.dismiss()

    def _deal(self) -> Iterator[int]:
        """As in Locust, the classes with a `fixed_count` come first, and the others by weight."""
        fixed = [number for number, cls in enumerate(self._classes) for _ in range(cls.fixed_count)]
        weights = [0 if cls.fixed_count else cls.weight for cls in self._classes]
        return itertools.chain(fixed, deal(weights) if any(weights) else itertools.cycle(fixed))

    def _hold_users(self, stages: list[Stage], from_s: float, level_number: int) -> None:
        assignment = self._worker_run.assignment
        gevent.sleep(max(0, from_s - monotonic()))
        while monotonic() < self._worker_run.stop_s:
            wanted = share_of(round(level_at(stages, monotonic() - from_s)), assignment.index, assignment.workers)
            while len(self._users) > wanted:
                if (user := self._users.pop()).greenlet:
                    user.stop()  # after its current request
            for _ in range(min(_SPAWNS_PER_TURN, wanted - len(self._users))):
                self._start_user(len(self._users) * assignment.workers + assignment.index)
            gevent.sleep(_STEADY_POLL_S if len(self._users) == wanted else _RAMP_POLL_S)
            has_started_all = wanted > 0 and len(self._users) == wanted
            if has_started_all and not self._runner.user_greenlets and len(stages) == 1:
                self._worker_run.out_of_work = True  # each has raised StopUser

    def _start_user(self, place: int) -> None:
        """Places are numbered across all the workers, so that each worker gives the same place the same class."""
        while len(self._class_of_place) <= place:
            self._class_of_place.append(next(self._class_order))
        user = self._classes[self._class_of_place[place]](self._runner.environment)
        self._times_filled[place] += 1  # a new user in an old place must not repeat that place's prompts
        user.take_place(f"u{place}" if self._times_filled[place] == 1 else f"u{place}.{self._times_filled[place]}")
        user.start(self._runner.user_greenlets).link(lambda _: user.leave())
        self._users.append(user)

    def _send_arrivals(self, stages: list[Stage], from_s: float, level_number: int) -> None:
        plan, assignment = self._worker_run.plan, self._worker_run.assignment
        times = arrival_times(stages, plan.arrivals, Random(f"{plan.seed}/arrivals/{level_number}"))
        arrivals: Iterator[tuple[int, tuple[float, int]]] = enumerate(zip(times, self._deal(), strict=False))
        for number, (at_s, chosen) in itertools.islice(arrivals, assignment.index, None, assignment.workers):
            if not self._arrive(self._classes[chosen], f"a{level_number}.{number}", from_s + at_s):
                return

    def _send_trace(self, stages: list[Stage], from_s: float, level_number: int) -> None:
        assert self.feed
        due_s = from_s
        while given := self.feed.take():
            number, row = given
            due_s = from_s + row.at_s
            user = self._arrive(self._classes[0], f"t{number}", due_s)
            if not isinstance(user, Replaying):  # the run has stopped
                return
            user.given = given
        gevent.sleep(max(0, due_s - monotonic()) + _LAST_ARRIVAL_S)
        if self.feed.span.has_sessions:
            self._worker_run.out_of_work = True  # the run ends with the last of them
        else:
            self._worker_run.stop(self._worker_run.plan.grace_s)

    def _arrive(self, cls: type[RecordedUser], place: str, due_s: float) -> RecordedUser | None:
        """Start a user who does one task and leaves. Arrivals never wait for earlier replies."""
        if cls.asks_once and read_batcher().is_busy:
            self._await_round(due_s)
        else:
            gevent.sleep(max(YIELD_S, due_s - cls.lead_s - monotonic()))
        if due_s >= self._worker_run.stop_s or self._worker_run.out_of_work:
            return None
        user = cls(self._runner.environment)
        user.take_place(place)
        user.arrives_s = due_s
        if cls.asks_once:
            self._spare_greenlets.start(functools.partial(_one_task, user))
        else:  # a locustfile may keep state in its greenlet
            self._runner.user_greenlets.spawn(_one_task, user)
        return user

    def _await_round(self, due_s: float) -> None:
        """Users who arrive close together get ready together, which is cheaper. Each then waits for its own time."""
        self._left_in_round -= 1
        if self._left_in_round <= 0 or due_s > self._round_ends_s:
            gevent.sleep(max(YIELD_S, due_s - TURN_S - monotonic()))
            self._left_in_round, self._round_ends_s = _ARRIVALS_PER_ROUND, due_s + ROUND_S


def _one_task(user: RecordedUser) -> None:
    """What Locust's `User.run` does, but for one task and with no loop."""
    user._state = LOCUST_STATE_RUNNING
    tasks = user._taskset_instance = DefaultTaskSet(user)
    try:
        user.on_start()
        try:
            tasks.execute_task(user.tasks[0] if len(user.tasks) == 1 else user.random.choice(user.tasks))
        finally:
            user.on_stop()
    except (StopUser, RescheduleTask, RescheduleTaskImmediately):  # a TaskSet ends by interrupt()
        pass
    except Exception as error:
        user.environment.events.user_error.fire(user_instance=user, exception=error, tb=error.__traceback__)
    finally:
        user.leave()
        user._taskset_instance = None  # a cycle, which would keep each user until a rare full collection
