"""Findings about a server or its host that restarted."""

import re
from dataclasses import replace

from reports.analysis.diagnosis.checks.failed_start import FailedStart
from reports.analysis.diagnosis.checks.restart import Restart, RestartLoop
from reports.analysis.diagnosis.checks.restart_signs import HostFate, RestartSign
from reports.charts.panels import Panel
from reports.documents.postmortem.flags import Option
from reports.documents.postmortem.wording import Wording, WordingContext, words_for
from reports.words import count, listed, number, span

_FATES = {
    HostFate.REBOOT: (
        "was rebooted",
        "Its journal shows a shutdown in order, so a person or a program asked for it.",
        "Find who asked with 'journalctl -b -1 -e'; unattended upgrades are a common one. Reboot one host at a time.",
    ),
    HostFate.POWER_OFF: (
        "went off with no shutdown",
        "Its journal just ends, and a boot follows. It lost power, or it hung and was reset.",
        "Check its power supply, and its heat and free memory just before. Some GB10 owners cap the clock near "
        "2,100 MHz ('nvidia-smi -lgc') to keep it cooler. Watch it from another machine, so that the readings survive.",
    ),
    HostFate.BOOT: (
        "booted again",
        "Its boot time changed. That does not say whether it shut down in order or lost power.",
        "Import 'journalctl -o json' from that host, from before the boot, to tell which.",
    ),
}


def _named(subject: str) -> str:
    return f"replica {subject}" if ":" in subject else subject


def _restart_title_and_observed(facts: Restart, context: WordingContext) -> tuple[str, str]:
    start, end, last_up = map(context.clock, (context.finding.start_s, context.finding.end_s, facts.last_up_s or 0))
    name = _named(context.subject)
    systemd = f"systemd{f' on {facts.host}' if facts.host else ''} saw it stop at {start}"
    restarted = f"{name} restarted, taking {context.lasting}"
    gone = f"{name} went down, and was not back {context.lasting} later"
    if context.finding.end_s - context.finding.start_s < 1:
        gone = f"{name} went down as the evidence ends"
    if facts.seen_by is RestartSign.FAILING_HEALTH and facts.last_up_s is None:
        return (
            f"{name} was down all along",
            "It never passed a health check. It may have stopped, or its URL may be wrong.",
        )
    new_counters = f"It last answered at {last_up}, and was back at {end} with new counters."
    return {
        RestartSign.NEW_COUNTERS: (restarted, new_counters),
        RestartSign.BETWEEN_RUNS: (f"{name} restarted between two runs", new_counters),
        RestartSign.FAILING_HEALTH: (
            gone,
            f"It last passed its health check at {last_up}, and was still failing it when the data ends.",
        ),
        RestartSign.FPGA_COUNTERS: (restarted, f"Its counters fell back to zero between {start} and {end}."),
        RestartSign.UNIT_STARTED: (restarted, f"{systemd}, and started it at {end}. Loading a model takes longer."),
        RestartSign.UNIT_FAILED: (f"{context.subject} failed to start", f"{systemd}, and could not start it."),
        RestartSign.SERVER_LOG: (
            restarted if facts.came_back else gone,
            f"By its own log, it went down near {start}"
            + (f", and was ready at {end}." if facts.came_back else ", and did not become ready."),
        ),
        RestartSign.HOST_JOURNAL: (restarted, f"Its journal's last line was at {start}, and it booted at {end}."),
        RestartSign.HOST_BOOT_TIME: (restarted, f"It was last read at {last_up}, and booted at {end}."),
    }[facts.seen_by]


@words_for.register
def _restart(facts: Restart, context: WordingContext) -> Wording:
    title, observed = _restart_title_and_observed(facts, context)
    if context.is_fpga:
        inferred = "Every visitor was disconnected, and their pages reconnected."
        remedy = "Restart it when few are connected."
        return Wording(title=title, observed=observed, inferred=inferred, remedy=remedy, panel=Panel.CONCURRENCY)
    if facts.ok + facts.failed:
        observed += f" Meanwhile {count(facts.ok, 'request')} succeeded and {number(facts.failed)} failed."
    none_did = f"{'For part of that time, no' if facts.ok else 'No'} other copy carried the load."
    words = Wording(
        title=title,
        observed=observed,
        inferred={True: "The other copy carried the load.", False: none_did, None: None}[facts.others_carried_load],
        remedy=(
            "If it was not planned, read the unit's journal from just before. Keep a second copy serving through it."
        ),
        panel=Panel.LOAD,
    )
    return _with_its_cause(words, facts.killed_by, facts.host_fate, f"the host {facts.host}", context)


def _with_its_cause(
    words: Wording, killed_by: str | None, fate: HostFate | None, host: str, context: WordingContext
) -> Wording:
    if killed_by:
        words = replace(
            words,
            reason=f"{words.title}, after '{killed_by}'",
            observed=f"{words.observed} Just before, a log said '{killed_by}'.",
            remedy=_remedy_for(killed_by, context),
        )
    if fate:
        what, inferred, remedy = _FATES[fate]
        inferred = " ".join(filter(None, (inferred, words.inferred)))
        title = f"{host} {what}, after '{killed_by}'" if killed_by else f"{host} {what}"
        words = replace(words, title=title, reason="", inferred=inferred, remedy=words.remedy if killed_by else remedy)
    return words


def _remedy_for(line: str, context: WordingContext) -> str:
    if "Xid" in line:
        return "Look that Xid up in NVIDIA's catalogue, which says whether the program, the driver or the card failed."
    if re.search(r"of memory|memory pressure|OOM|Killed|SIG(TERM|KILL) to", line):
        memory_flag = context.flag(Option.MEMORY)
        return f"Lower {memory_flag}, or move other work off that host. On a GB10 the GPU shares its memory."
    return "Read the server's own log from just before that line for the first error, and have a supervisor restart it."


@words_for.register
def _restart_loop(facts: RestartLoop, context: WordingContext) -> Wording:
    unit, suspects = facts.unit, listed(facts.started_before_each)
    observed = f"It restarted {facts.restarts} times, about every {span(facts.every_s)}."
    inferred = "Something keeps stopping it: a watchdog, a conflicting unit or a crash."
    remedy = "Import 'journalctl -o json' from that host to name the unit. Disable it with 'systemctl disable --now'."
    if suspects:
        observed += f" Each time {unit or 'it'} stopped, {suspects} had just started."
        inferred = f"Starting {suspects} stops it, as a watchdog and a Conflicts= line would."
        remedy = (
            f"Run 'systemctl disable --now' on {suspects} and any timer of theirs. "
            "Stopping is not enough: enabled units come back."
        )
    elif unit:
        observed += f" The unit is {unit}."
        remedy = f"Read the journal of {unit} before each stop. Disable any watchdog with 'systemctl disable --now'."
    words = Wording(
        title=f"{_named(context.subject)} restarted {facts.restarts} times in {context.lasting}",
        observed=observed,
        inferred=inferred,
        remedy=remedy,
        panel=Panel.CONCURRENCY if context.is_fpga else Panel.LOAD,
    )
    if suspects:
        return words
    return replace(_with_its_cause(words, facts.killed_by, facts.host_fate, "its host", context), title=words.title)


@words_for.register
def _failed_start(facts: FailedStart, context: WordingContext) -> Wording:
    again = f" {facts.attempts} times" if facts.attempts > 1 else ""
    with_error = f", with '{facts.error}'" if facts.error else ""
    said, mend = f"Its own log says '{facts.error}'.", "Mend what that error names."
    if not facts.error:
        said, mend = "Its log breaks off, and another start follows.", "Read its host's journal for what ended it."
    end = f"It was ready at {context.clock(context.finding.end_s)}." if facts.came_back else "It never became ready."
    return Wording(
        title=f"{_named(context.subject)} failed to start{again}{with_error}",
        observed=f"{said} {end}",
        remedy=f"{mend} Try a new configuration on one replica while another serves.",
        panel=Panel.OUTCOMES,
    )
