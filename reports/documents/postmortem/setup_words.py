"""Findings about how things are set up."""

from reports.analysis.diagnosis.checks.buffering import Lumps
from reports.analysis.diagnosis.checks.config_change import ConfigChange
from reports.analysis.diagnosis.checks.memory_pressure import LowMemory, OomKills, RefusedMemory
from reports.analysis.diagnosis.checks.mixed_counters import MixedCounters
from reports.charts.panels import Panel
from reports.documents.generator import generator_reasons
from reports.documents.postmortem.flags import Option
from reports.documents.postmortem.wording import Wording, WordingContext, words_for
from reports.words import count, listed, ms, number, percent
from telemetry.results import GeneratorFigures
from telemetry.signals import MEMORY_AVAILABLE


@words_for.register
def _buffering(facts: Lumps, _: WordingContext) -> Wording:
    return Wording(
        title="replies arrived in one lump instead of streaming",
        observed=(
            f"In {number(facts.lumps)} of {count(facts.streams, 'stream')}, every token came at once, "
            f"after {ms(facts.median_latency_ms)} at the median."
        ),
        inferred=(
            "Something between the server and the client holds the stream until it ends, "
            "so time to first token is the whole reply's."
        ),
        remedy="Set 'proxy_buffering off' for this location, and take text/event-stream out of gzip_types.",
        panel=Panel.TTFT,
    )


@words_for.register
def _low_memory(facts: LowMemory, context: WordingContext) -> Wording:
    return Wording(
        title=f"{context.subject} had only {number(facts.available_gib)} GiB of memory left",
        observed=f"Available memory fell to {percent(facts.available_share)} of the host's."
        + (f" Up to {number(facts.swap_used_gib)} GiB was swapped out." if facts.swap_used_gib else ""),
        inferred="Other work shares this machine with the model. If memory runs out, the whole host can hang.",
        remedy=(
            f"Lower that copy's {context.flag(Option.MEMORY)} and restart it while "
            "another serves, or move the other work."
        ),
        panel=MEMORY_AVAILABLE,
    )


@words_for.register
def _oom_kills(facts: OomKills, context: WordingContext) -> Wording:
    return Wording(
        title=f"{context.subject} ran out of memory, and killed {'a process' if facts.kills == 1 else 'processes'}",
        observed=f"Its journal says '{facts.first_line}'.",
        inferred="The largest process is the likeliest to be killed, and that is usually the model server.",
        remedy=f"Lower the server's {context.flag(Option.MEMORY)} or raise its memory limit, or move the other work.",
        panel=MEMORY_AVAILABLE,
    )


@words_for.register
def _refused_memory(facts: RefusedMemory, context: WordingContext) -> Wording:
    return Wording(
        title=f"{context.subject} was short of memory for {context.lasting}",
        observed=f"Its journal has {count(facts.lines, 'line')} such as '{facts.first_line}'.",
        inferred="On a GB10 the GPU shares the host's memory, and the whole machine can hang when it runs out.",
        remedy=f"Lower the server's {context.flag(Option.MEMORY)}, or move other work off that host.",
        panel=MEMORY_AVAILABLE,
    )


@words_for.register
def _config_change(facts: ConfigChange, context: WordingContext) -> Wording:
    who = context.subject or "the server"
    return Wording(
        title=f"{who} came back with other settings ({facts.changes})",
        observed=(
            f"At {context.clock(context.finding.start_s)}, what {who} says of itself had changed: {facts.changes}."
        ),
        remedy="Unless that was meant, put the settings back. 'tidegauge predict' can price a change beforehand.",
        panel=Panel.LATENCY,
    )


@words_for.register
def _mixed_counters(facts: MixedCounters, context: WordingContext) -> Wording:
    readings = f"{count(facts.readings, 'reading')} {'of' if facts.by_us else 'by'} {context.subject}"
    processes = f" They came from {facts.processes} different processes." if facts.processes > 1 else ""
    return Wording(
        title="metrics were read through the proxy",
        observed=f"{readings} went through the proxy.{processes}",
        inferred="Counters read this way jump back and forth, so any rate or alert made from them is wrong.",
        remedy="Read each replica's /metrics at its own address, work out rates for each, and then sum them.",
        panel=Panel.TOKENS,
    )


@words_for.register
def _generator_limited(facts: GeneratorFigures, _: WordingContext) -> Wording:
    return Wording(
        title="the load generator, not the server, was the limit",
        observed=f"In this run, {listed(generator_reasons(facts.health))}.",
        inferred="Its timings include our own delay, so treat any slowness found here with doubt.",
        remedy="Add --workers, or run the generator on a machine of its own.",
        panel=Panel.CONCURRENCY,
    )
