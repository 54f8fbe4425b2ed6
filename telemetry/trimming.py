"""Cuts from a live journal the lines that the store has, for runs that may go on for months."""

from telemetry.journal import JournalReader, JournalWriter, loaded_offset
from telemetry.records import Batch, EventCode, Run, Trimmed

KEPT_S = 30  # after they are loaded, because live views work their last 30 s out from the journal
MOST_COPIED_BYTES = 16 << 20  # appends wait while the lines not yet loaded are copied


class Trimmer:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._trimmed_to = self._loaded_to = 0
        self._due_s = 0.0

    @property
    def unloaded_bytes(self) -> int:
        return self._journal.size - loaded_offset(self._journal.path)

    def trim_if_due(self, now_s: float) -> None:
        """Notes how far the store has loaded, and trims to that offset `KEPT_S` later."""
        if self._loaded_to <= self._trimmed_to:
            self._loaded_to, self._due_s = loaded_offset(self._journal.path), now_s + KEPT_S
        elif now_s >= self._due_s:
            offset, self._loaded_to = self._loaded_to, 0
            if 0 <= self._journal.size - offset <= MOST_COPIED_BYTES:
                self._trim_to(offset)

    def _trim_to(self, offset: int) -> None:
        reader, trimmed = JournalReader(self._journal.path), Trimmed()
        run: Run | None = None
        for batch in reader.batches():
            if reader.offset > offset:
                break
            run, trimmed = batch.run or run, batch.trimmed or trimmed
            _count(batch, trimmed)
            trimmed.size_bytes = reader.offset
        self._journal.replace_start(Batch(run=run), trimmed)
        self._trimmed_to = offset


def _count(batch: Batch, trimmed: Trimmed) -> None:
    trimmed.open_request_ids.update(request.request_id for request in batch.opened)
    for request in batch.requests:
        trimmed.open_request_ids.discard(request.request_id)
        trimmed.outcomes[request.outcome] = trimmed.outcomes.get(request.outcome, 0) + 1
        trimmed.output_tokens += request.output_tokens or 0
    trimmed.proxied.update(event.subject or "" for event in batch.events if event.code == EventCode.PROXIED_SCRAPE)
