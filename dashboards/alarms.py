"""What is wrong with a live run right now, in words."""

from collections.abc import Iterator

from dashboards.live import LiveStats
from dashboards.open_requests import Silence
from reports.blocks import Text
from reports.documents.generator import generator_reasons
from reports.documents.phrases import missing_records
from reports.words import count, listed, span
from telemetry.records import EventCode


def alarms(stats: LiveStats) -> Iterator[Text]:
    """Worst first."""
    if silence := stats.silence:
        yield Text(silence_words(silence), "warn" if silence.are_unstreamed and not silence.failed else "bad")
    yield from (Text(event.text, "bad") for event in stats.alerts.values() if event.code != EventCode.ALERT_RESOLVED)
    if stats.is_running and (down := [name for name, replica in stats.replicas.items() if replica.is_up is False]):
        yield Text(f"{listed(down)} {'are' if down[1:] else 'is'} not answering health checks.", "bad")
    yield from missing_records(gap.text for gap in stats.gaps)
    for worker, for_s in stats.unheard_workers.items():
        yield Text(f"Worker {worker} has not been heard for {span(round(for_s))}, so its requests are unknown.", "warn")
    if reasons := "; ".join(generator_reasons(stats.tallies()[0].health)):
        yield Text(f"The load generator is the limit, not the server: {reasons}.", "warn")


def silence_words(silence: Silence) -> str:
    waiting = f"{count(silence.waiting, 'request')} {'is' if silence.waiting == 1 else 'are'} waiting"
    parts = [waiting] * bool(silence.waiting) + [f"{count(silence.failed, 'request')} failed"] * bool(silence.failed)
    doubt = " Replies that are not streamed may only be slow." * silence.are_unstreamed
    return f"Nothing is being answered: no output for {span(round(silence.lasting_s))}, and {listed(parts)}.{doubt}"
