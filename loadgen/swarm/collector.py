"""The master's side of the link: it assigns the work, and journals each worker's batches exactly once.

Workers poll, and every response carries the state that the worker should be in, so no message matters if it is lost.
Batches are numbered. Only the next in line is journalled and acknowledged; a worker keeps the rest to send again.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec
from locust.rpc import Message
from locust.runners import Runner

from loadgen.plan import Assignment, Ended, Poll, Response, Sender, Start
from loadgen.swarm.worker import POLL, RESPONSE, VERSION
from loadgen.traffic.arrivals import Stage
from telemetry.errors import BadInput, CannotMeasure, TidegaugeError
from telemetry.journal import JournalWriter
from telemetry.records import Batch, Event, EventCode, LoadModel, RunStatus
from telemetry.units import UnixClock, iso

SILENT_S = 10.0  # once the run is otherwise over, a worker this quiet is given up
ABANDONED_S = 60.0  # during a run, the master and a worker give each other up after a silence this long
_PAGE_BYTES = 256 << 10  # of a trace, in one response
_READY_WITHIN_S = 3  # a worker heard this lately can take part in a run
# Time for the workers to get ready, so that the first arrivals are not late. Some scenarios have more to prepare.
_QUICK_START_S = 0.05
_PREPARED_START_S = 0.5


@dataclass
class WorkerState:
    node_id: str
    heard_s: float
    synced: bool = False
    acknowledged: int = 0
    done: bool = False
    dead: bool = False
    is_reported_lost: bool = False


@dataclass
class ActiveRun:
    start: Start
    journal: JournalWriter
    unix_clock: UnixClock
    assignment: Assignment
    workers: dict[str, WorkerState]
    status: RunStatus = RunStatus.FINISHED
    outcome: Ended = field(default_factory=Ended)
    stop_reason: str | None = None
    load_changes: list[str] = field(default_factory=list)


class Collector:
    def __init__(self, runner: Runner, trace_fd: int | None = None) -> None:
        self._runner, self._trace_fd = runner, trace_fd
        self._workers: dict[str, WorkerState] = {}
        self._assignment_version = 0
        self.run: ActiveRun | None = None
        self.on_batch: Callable[[bytes], None] | None = None
        runner.register_message(POLL, self._on_poll)

    def ready_workers(self) -> dict[str, WorkerState]:
        fresh_s = monotonic() - _READY_WITHIN_S
        return {
            name: worker
            for name, worker in sorted(self._workers.items())
            if worker.synced and not worker.dead and worker.heard_s > fresh_s
        }

    def begin(self, start: Start) -> None:
        unix_clock, workers, plan = UnixClock(), self.ready_workers(), start.plan
        if not workers:
            raise CannotMeasure("No worker is connected. Start the command again.")
        starts_quickly = plan.model == LoadModel.USERS or start.run.scenario == "synthetic"
        start_s = monotonic() + (_QUICK_START_S if starts_quickly else _PREPARED_START_S)
        start.run.started_at = start_s + unix_clock.offset_s
        journal = JournalWriter(Path(start.journal), Batch(run=start.run))
        for worker in workers.values():
            worker.acknowledged, worker.done, worker.is_reported_lost = 0, False, False
        assignment = Assignment(
            run_id=start.run.run_id,
            plan=plan,
            index=0,
            workers=len(workers),
            start_s=start_s,
            unix_offset_s=unix_clock.offset_s,
            level_s=start_s,
        )
        self.run = ActiveRun(start, journal, unix_clock, assignment, workers)
        self._announce()

    def set_level(self, stages: list[Stage], by_hand: str | None = None) -> None:
        if self.run:
            if by_hand:
                self._note_change(self.run, by_hand)
            assignment = self.run.assignment
            assignment.plan.stages = stages
            assignment.level_s = monotonic()
            assignment.level_number += 1
            self._announce()

    def stop(self, grace_s: float, status: RunStatus, reason: str | None = None) -> None:
        if self.run:
            self.run.stop_reason = self.run.stop_reason or reason
            self.run.assignment.stop_grace_s = grace_s
            if self.run.status == RunStatus.FINISHED:  # the first reason to end early is the one that is kept
                self.run.status = status
            self._announce()

    def worker_died(self, name: str) -> None:
        if name in self._workers:
            self._workers[name].dead = True
            if self.run and name in self.run.workers:
                self._append(self.run, msgspec.json.encode(Batch(events=self._newly_lost(self.run, [name]))))

    def is_over(self) -> bool:
        assert self.run
        run, now_s = self.run, monotonic()
        if run.outcome.error and run.outcome.exit_code == CannotMeasure.exit_code:
            return True  # the journal cannot be written, so no worker's last batches will be acknowledged
        workers = run.workers.values()
        past_end = now_s > run.assignment.start_s + (run.assignment.plan.duration_s or float("inf"))
        ending = past_end or run.assignment.stop_grace_s is not None or any(worker.done for worker in workers)
        give_up_after_s = SILENT_S if ending else ABANDONED_S
        return all(worker.done or worker.dead or now_s - worker.heard_s > give_up_after_s for worker in workers)

    def end(self) -> Ended:
        """Close the journal, saying whose records are missing."""
        assert self.run
        run, self.run = self.run, None
        started = run.start.run
        lost = [name for name, worker in run.workers.items() if not worker.done]
        status = RunStatus.INTERRUPTED if lost or run.outcome.error else run.status
        record = msgspec.structs.replace(started, status=status, ended_at=run.unix_clock.now())
        notes = []
        if run.load_changes:
            notes.append(f"The load was changed by hand: {'; '.join(run.load_changes)}.")
        if reason := run.stop_reason or run.outcome.error:
            notes.append(reason)
        if notes:
            changes = {"load_changes": run.load_changes} if run.load_changes else {}
            record.settings = (started.settings or {}) | changes | {"notes": [*started.known_settings.notes, *notes]}
        self._append(run, msgspec.json.encode(Batch(run=record, events=self._newly_lost(run, lost))))
        run.journal.close()
        return run.outcome

    def _newly_lost(self, run: ActiveRun, names: list[str]) -> list[Event]:
        events = []
        for name in names:
            worker = run.workers[name]
            if not worker.is_reported_lost and not worker.done:
                worker.is_reported_lost = True
                heard_s = worker.heard_s + run.unix_clock.offset_s
                text = (
                    f"worker {name} was last heard at {iso(round(heard_s))}: "
                    f"its 1/{len(run.workers)} of the load and of the records is missing from then on"
                )
                events.append(Event(heard_s, "tidegauge", EventCode.WORKER_LOST, text, name))
        return events

    def _note_change(self, run: ActiveRun, load: str) -> None:
        run.load_changes.append(f"to {load} after {monotonic() - run.assignment.start_s:.0f} s")
        event = Event(run.unix_clock.now(), "tidegauge", EventCode.LOAD_CHANGED, f"load changed to {load}")
        self._append(run, msgspec.json.encode(Batch(events=[event])))

    def _announce(self) -> None:
        assert self.run
        self._assignment_version += 1
        for name, worker in self.run.workers.items():
            self._respond(worker, Response(now_s=monotonic(), assignment_version=self._assignment_version), name)

    def _on_poll(self, msg: Message, **_: Any) -> None:
        now_s, run = monotonic(), self.run
        response = Response(now_s=now_s, assignment_version=self._assignment_version)
        if (version := msgspec.msgpack.decode(msg.data, type=Sender).version) != VERSION:
            response.refusal = f"The master runs tidegauge {VERSION} and this worker {version}. Install the same."
            return self._respond(WorkerState(msg.node_id, now_s), response, None)
        poll = msgspec.msgpack.decode(msg.data, type=Poll)
        response.poll_sent_s = poll.sent_s
        worker = self._workers.setdefault(poll.worker, WorkerState(msg.node_id, now_s))
        worker.heard_s, worker.synced = now_s, poll.synced
        if run and poll.worker in run.workers and poll.run_id == run.assignment.run_id:
            self._journal_batches(run, worker, poll)
            response.run_id, response.acknowledged = poll.run_id, worker.acknowledged
            response.resend = worker.acknowledged < poll.newest
            if poll.trace_offset is not None and self._trace_fd is not None:
                response.trace_offset = poll.trace_offset
                response.trace_page = os.pread(self._trace_fd, _PAGE_BYTES, poll.trace_offset)
        is_out_of_date = poll.assignment_version < self._assignment_version
        return self._respond(worker, response, poll.worker if is_out_of_date else None)

    def _journal_batches(self, run: ActiveRun, worker: WorkerState, poll: Poll) -> None:
        for number, batch in poll.batches:
            # Anything else is a repeat, or follows a lost batch and will come again.
            if number == worker.acknowledged + 1 and self._append(run, batch):
                worker.acknowledged = number
        worker.done = poll.done and worker.acknowledged == poll.newest
        if poll.error and not run.outcome.error:
            run.outcome = Ended(poll.error, exit_code=BadInput.exit_code)
            self.stop(0, RunStatus.INTERRUPTED)

    def _append(self, run: ActiveRun, batch: bytes) -> bool:
        try:
            run.journal.append_encoded(batch)
        except TidegaugeError as error:
            if not run.outcome.error:
                run.outcome = Ended(str(error), error.exit_code)
                self.stop(0, RunStatus.INTERRUPTED)
            return False
        if self.on_batch:
            self.on_batch(batch)
        return True

    def _respond(self, worker: WorkerState, response: Response, assignment_for: str | None) -> None:
        if self.run and assignment_for in self.run.workers:
            response.assignment = msgspec.structs.replace(
                self.run.assignment, index=list(self.run.workers).index(assignment_for)
            )
        self._runner.send_message(RESPONSE, msgspec.msgpack.encode(response), worker.node_id)
