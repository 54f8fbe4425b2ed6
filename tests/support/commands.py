"""Running the `tidegauge` command: installed, or in the test's own process where it starts no other."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import tidegauge
from support.paths import BIN
from support.processes import wait_for
from tidegauge.cli import main

# Starting Python and DuckDB costs far more than any of these does on a test's few rows.
NEED_NO_LOCUST = ("report", "compare", "postmortem", "runs", "sql", "import", "export")


@dataclass
class Finished:
    returncode: int
    out: str
    err: str


@contextlib.contextmanager
def captured(name):
    """Sends `stdout` or `stderr` to a file. Its descriptor is moved too, since `export` writes there directly."""
    number = {"stdout": 1, "stderr": 2}[name]
    usual = os.dup(number)
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as file, mock.patch.object(sys, name, file):
        os.dup2(file.fileno(), number)
        try:
            yield file
        finally:
            os.dup2(usual, number)
            os.close(usual)


def in_process(folder, arguments):
    with (
        contextlib.chdir(folder),
        mock.patch.object(sys, "argv", ["tidegauge", *arguments]),
        captured("stdout") as out,
        captured("stderr") as err,
    ):
        status = 0
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
        out.seek(0)
        err.seek(0)
        return Finished(status, out.read(), err.read())


def words(arguments):
    """The first argument is split at spaces; the rest are passed whole."""
    return [*arguments[0].split(), *map(str, arguments[1:])]


def checked(finished, status):
    assert "Traceback" not in finished.err, finished.err
    assert finished.returncode in ((status,) if isinstance(status, int) else status), finished.err + finished.out
    return finished


class Cli:
    def __init__(self, folder):
        self.folder, self.store, self._started = folder, folder / "tidegauge.duckdb", []

    def start(self, *arguments, env=None, program="tidegauge", **options):
        process = subprocess.Popen(
            [BIN / program, *words(arguments)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self._started.append(process)
        return process

    def finish(self, process, status=0):
        process.out, process.err = process.communicate(timeout=150)
        process.err = process.err or ""  # it is None where the test sent it to a file
        return checked(process, status)

    def __call__(self, *arguments, status=0, **options):
        if not options and words(arguments)[0] in NEED_NO_LOCUST:
            return self.here(*arguments, status=status)
        return self.finish(self.start(*arguments, **options), status)

    def here(self, *arguments, status=0):
        """Runs any command in this process."""
        return checked(in_process(self.folder, words(arguments)), status)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).out)

    def error(self, *arguments, status=2, **options):
        result = self(*arguments, status=status, **options)
        assert result.out == ""
        return result.err

    def sql(self, query):
        return tidegauge.sql(query, self.store)

    def report(self):
        return tidegauge.report(store=self.store)

    def runs(self):
        return self.json("runs")

    def journalled(self, text, times=1):
        journals = Path(f"{self.store}.journal")
        wait_for(lambda: sum(path.read_text().count(text) for path in journals.glob("*.jsonl")) >= times)

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
                process.communicate()
