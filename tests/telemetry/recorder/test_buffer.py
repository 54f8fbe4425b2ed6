import asyncio
import contextlib
from types import SimpleNamespace

from telemetry.journal import JournalReader, JournalWriter
from telemetry.recorder.buffer import RecordBuffer
from telemetry.records import Batch
from telemetry.wire.reply import Reply


def written(tmp_path, spoil):
    """Whether it says that all was written, its warnings before the stop, and what was."""
    warnings, path = [], tmp_path / "run.main.jsonl"
    buffer = RecordBuffer(
        "run", None, False, warnings.append, SimpleNamespace(began=warnings.append, ended=lambda: None)
    )
    for visitor in "abc":
        buffer.finished(Reply(buffer.open("chat", 0, visitor), 0))
    spoil(buffer)

    async def main():
        stopping = asyncio.Event()
        writing = asyncio.create_task(buffer.keep_writing(journal, stopping))
        async with asyncio.timeout(10):
            while not warnings:
                await asyncio.sleep(0.02)
        stopping.set()
        return await writing

    with contextlib.closing(JournalWriter(path, Batch())) as journal:
        return asyncio.run(main()), warnings, list(JournalReader(path).batches())[-1]


def test_a_row_that_cannot_be_written_costs_only_itself(tmp_path):
    _, warnings, batch = written(tmp_path, lambda buffer: setattr(buffer.batch.requests[1], "error", "\udce9"))
    assert ([row.visitor for row in batch.requests], batch.events[0].code) == (["a", "c"], "records_dropped")
    assert warnings == ["1 records could not be encoded, and were left out."]


def test_a_dead_writer_is_announced_at_once(tmp_path):
    is_whole, (warning,), batch = written(tmp_path, lambda buffer: buffer.sweeps.add(lambda _: 1 / 0))
    assert (is_whole, batch.events[0].code) == (False, "records_dropped")
    assert warning.startswith("Recording has stopped (ZeroDivisionError")
