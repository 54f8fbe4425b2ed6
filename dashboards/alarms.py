"""What is wrong with a live run right now, in words."""

from collections.abc import Iterator

from reports.analysis.live import LiveStats
from reports.blocks import Text
from reports.documents.generator import generator_reasons
from reports.documents.phrases import missing_records
from reports.documents.present import trouble_words
from reports.words import listed, span
from telemetry.records import EventCode
from telemetry.service.spells import Sign


def alarms(stats: LiveStats) -> Iterator[Text]:
    """Worst first."""
    if stats.is_running:
        yield from (Text(words, "bad") for words in trouble_words(stats.present))
    yield from (Text(event.text, "bad") for event in stats.alerts.values() if event.code != EventCode.ALERT_RESOLVED)
    in_a_spell = {spell.lane.replica for spell in stats.present.spells if spell.sign is Sign.HEALTH}
    down = [name for name, replica in stats.replicas.items() if replica.is_up is False and name not in in_a_spell]
    if stats.is_running and down:
        yield Text(f"{listed(down)} {'are' if len(down) > 1 else 'is'} not answering health checks.", "bad")
    yield from missing_records(gap.text for gap in stats.gaps)
    for worker, for_s in stats.unheard_workers.items():
        yield Text(f"Worker {worker} has not been heard for {span(round(for_s))}, so its requests are unknown.", "warn")
    if reasons := "; ".join(generator_reasons(stats.tallies()[0].health)):
        yield Text(f"The load generator is the limit, not the server: {reasons}.", "warn")
