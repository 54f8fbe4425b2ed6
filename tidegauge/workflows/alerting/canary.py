"""`--canary`: a few questions to each replica on a timer, so that one that starts to garble is noticed with no traffic.

Its probes are kept in a table of their own, and count in no figure of the real traffic. The monitor finds them there.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from time import monotonic

from loadgen.probing.asker import Asked, Asker, new_session, within
from loadgen.probing.questions import Questions
from loadgen.probing.servers import check_replica
from loadgen.target import Target
from reports.analysis.check.canary import CanaryHistory
from telemetry.errors import TidegaugeError
from telemetry.journal import JournalWriter
from telemetry.records import FAILURES, Batch, Probe
from tidegauge.workflows.alerting.own_trouble import OwnTrouble

_DEPTH_TOKENS = 2048  # some faults spare short prompts
_USUAL_ROUND = 2  # questions of each length
_FULL_ROUND = 9  # of each length, when there is doubt or no history yet
_LONGEST_ROUND_S = 120
_WHILE_ALARMING_S = 30  # the longest wait between rounds during an alarm, so that its end is soon seen
_UNANSWERED_ROUNDS = 2  # in a row, before the canary says that it gets no answer


@dataclass
class Canary:
    servers: Mapping[str, Target]  # by each replica's name
    every_s: float
    keep_text: bool
    journal: JournalWriter
    trouble: Callable[[str], OwnTrouble]  # for that replica's going unanswered

    async def run(self) -> None:
        questions = Questions(Random())
        await asyncio.gather(*(self._watch(name, target, questions) for name, target in self.servers.items()))

    async def _watch(self, name: str, target: Target, questions: Questions) -> None:
        history, trouble, unanswered, asked = CanaryHistory(), self.trouble(name), 0, list[Asked]()
        async with new_session(target) as session:
            asker = Asker(session, target, name, questions, asked.append)
            while True:
                began_s, why = monotonic(), f"none came in {_LONGEST_ROUND_S} s"
                try:
                    if history.is_empty or unanswered:  # it may have come back with another model
                        await check_replica(target)
                    await within(_LONGEST_ROUND_S, asyncio.ensure_future(_round(asker, questions, history, asked)))
                except TidegaugeError as error:
                    why = str(error)
                probes = [one.probe for one in asked]
                asked.clear()
                is_alarming = history.is_alarming(probes)
                unanswered = 0 if any(probe.is_right is not None for probe in probes) else unanswered + 1
                if unanswered >= _UNANSWERED_ROUNDS:
                    why = next((probe.reply for probe in probes if probe.outcome in FAILURES), None) or why
                    trouble.began(f"The canary gets no answer from {name}, so its replies are unchecked: {why}")
                elif not unanswered:
                    trouble.ended()
                self._keep(probes, is_alarming)
                wait_s = min(self.every_s, _WHILE_ALARMING_S) if is_alarming or unanswered else self.every_s
                await asyncio.sleep(max(wait_s / 2, began_s + wait_s - monotonic()))

    def _keep(self, probes: list[Probe], is_alarming: bool) -> None:
        for probe in probes:
            probe.is_canary, probe.is_alarming = True, is_alarming
            probe.reply = probe.reply if self.keep_text else None  # a broken server may put a real user's words there
        with contextlib.suppress(TidegaugeError):  # a full disk is told by whoever writes the other rows
            self.journal.append(Batch(probes=probes))


async def _round(asker: Asker, questions: Questions, history: CanaryHistory, asked: list[Asked]) -> None:
    """A few questions, and more only if there is doubt, or nothing yet to hold them to."""
    depth = min(_DEPTH_TOKENS, (asker.target.context_tokens or 2 * _DEPTH_TOKENS) // 2)
    facts = questions.facts(depth, asker.target.calibration)
    for count in (_USUAL_ROUND, _FULL_ROUND - _USUAL_ROUND):
        for question in (*(questions.echo() for _ in range(count)), *itertools.islice(facts, count)):
            await asker.ask(question)
        probes = [one.probe for one in asked]
        is_answered = any(probe.is_right is not None for probe in probes)
        if not (is_answered and (history.is_empty or history.needs_more(probes))):
            return
