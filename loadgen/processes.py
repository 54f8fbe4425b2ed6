"""The command's handle on Locust's master and local workers, which are its subprocesses."""

import queue
import subprocess
import tempfile
import threading
import time
from types import TracebackType

import msgspec

from loadgen import plan
from loadgen.children import end_children, send_line, spawn
from telemetry.errors import BadInput, CannotMeasure, TidegaugeError


class LocustProcesses:
    """Starts its processes at once, so that they import Locust while the command checks the target."""

    def __init__(
        self, module: str, workers: int, remote_workers: int, host: str, port: int, *master_arguments: object
    ) -> None:
        self.trace = tempfile.TemporaryFile()  # noqa: SIM115  (closed on exit; nameless, so a kill leaves nothing)
        self._host = "127.0.0.1" if host in ("0.0.0.0", "*") else host
        self._notices: queue.Queue[plan.Notice] = queue.Queue()
        self.size = workers + remote_workers
        fd = self.trace.fileno()
        arguments = ("master", host, port, fd, self.size, *master_arguments)
        self._master = spawn(module, *arguments, stdout=subprocess.PIPE, pass_fds=[fd])
        self._workers = {f"w{n}": spawn(module, "worker", f"w{n}", stdout=2) for n in range(workers)}
        self._reported_dead: set[str] = set()
        self.ready = self.master_died = False
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self) -> "LocustProcesses":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.ready:  # still importing, with nothing to save
            for child in (self._master, *self._workers.values()):
                child.kill()
        end_children(self._master)
        end_children(*self._workers.values())
        self.trace.close()

    def send(self, command: plan.Command) -> None:
        send_line(self._master, msgspec.json.encode(command))

    def notice(self, timeout_s: float) -> plan.Notice | None:
        for name, worker in self._workers.items():
            if worker.poll() is not None and name not in self._reported_dead:
                if not self.ready:
                    raise CannotMeasure("A Locust worker died while starting. Its message, if any, is above.")
                self._reported_dead.add(name)
                self.send(plan.WorkerDied(name))
        try:
            notice = self._notices.get(timeout=timeout_s)
        except queue.Empty:
            return None
        self.ready = self.ready or isinstance(notice, plan.Ready)
        return notice

    def await_ready(self, deadline_s: float) -> None:
        while not self.ready:
            if time.monotonic() > deadline_s:
                raise CannotMeasure("The deadline passed before every worker had joined.")
            if isinstance(notice := self.notice(0.2), plan.Ended):
                raise error_of(notice)

    def _listen(self) -> None:
        assert self._master.stdout
        with self._master.stdout as lines:
            for line in lines:
                notice = msgspec.json.decode(line, type=plan.Notice)
                if isinstance(notice, plan.Listening):
                    for worker in self._workers.values():
                        send_line(worker, f"{self._host}:{notice.port}".encode())
                else:
                    self._notices.put(notice)
        self.master_died = True
        self._notices.put(plan.Ended("Locust's master died. What it had journalled is kept."))


def error_of(ended: plan.Ended) -> TidegaugeError:
    error_type = BadInput if ended.exit_code == BadInput.exit_code else CannotMeasure
    return error_type(ended.error)
