"""A check, as a document."""

import math
from collections.abc import Iterator, Sequence

from reports.analysis.check.results import Changed, Check, CheckDoubt, Contrast, Fault, Score, Suspect, group_of
from reports.blocks import Block, Bullets, Document, Heading, Table, Text, TonedText
from reports.documents.flaws import flaw_words
from reports.documents.phrases import TONES, describe, simulated_label
from reports.words import capitalised, count, listed, number, percent
from telemetry.records import FAILING_FLAWS, OTHER_WORK_FLAWS, Flaw, Skill
from telemetry.results import Verdict

_QUESTIONS: dict[str | None, str] = {
    None: "all questions",
    Skill.ECHO: "echoed codes",
    Skill.TOOL: "a path through a tool",
    Skill.BLOCK_EDGE: "prompts at a block's edge",
    Skill.CASE: "your cases",
}
_SIDES = {
    Suspect.LOADED: ("under load", "alone"),
    Suspect.WARM: ("from the cache", "cold"),
    Suspect.COLD: ("cold", "from the cache"),
    Suspect.REPLICA: ("on {replica}", "on the others"),
    Suspect.TODAY: ("now", "in the earlier run"),
}
_LONGER = "Give a longer --duration."
_MOST_SHOWN_CHARS = 160


def check_document(check: Check) -> Document:
    blocks = [*simulated_label(check.run.simulated), *check_blocks(check)]
    return Document(f"Check: {check.run.title}", describe(check.run), blocks)


def check_headline(check: Check) -> str:
    asked = sum(score.asked for score in check.scores)
    right = sum(score.right for score in check.scores)
    answers = f"{number(right)} of {count(asked, 'answer')} were right"
    if check.verdict is Verdict.PASS:
        return f"{answers}, with no nonsense and no drop beyond chance."
    return f"{answers}. {next(check_reasons(check))}"


def check_reasons(check: Check) -> Iterator[str]:
    """Why it did not pass, the worst first."""
    yield from (_fault_words(check, fault) for fault in check.faults)
    clearest: dict[object, Contrast] = {}
    for contrast in sorted(check.contrasts, key=lambda contrast: contrast.chance):
        if contrast.verdict is Verdict.FAIL:
            clearest.setdefault((contrast.suspect, contrast.replica, contrast.questions == Skill.CASE), contrast)
    yield from map(_drop_words, clearest.values())
    if check.verdict is Verdict.UNKNOWN:
        yield from (_doubt_words(check, doubt) for doubt in check.doubts)


def check_blocks(check: Check) -> Iterator[Block]:
    yield Text(f"{check.verdict.upper()}: {check_headline(check)}", TONES[check.verdict])
    if more := list(check_reasons(check))[1:]:
        yield Bullets(more)
    yield from (Text(words, "warn", label="Changed:") for words in map(changed_words, check.changes))
    yield from map(Text, _limits(check))
    if check.scores:
        yield from (Heading("Right answers"), _scores_table(check))
    if shown := [c for c in check.contrasts if _is_shown(c, check.contrasts)]:
        header = ["answers", "to", "right", "held to", "which had", "rules out a drop of", "verdict"]
        yield from (Heading("The model against itself"), Table(header, list(map(_contrast_row, shown))))
    if check.wrong_replies:
        rows = [
            [p.question, p.replica or "", p.flaw or p.outcome, p.expected or "", _in_one_line(p.reply)]
            for p in check.wrong_replies
        ]
        yield from (Heading("Wrong replies"), Table(["question", "replica", "flaw", "expected", "reply"], rows))


def _in_one_line(reply: str | None) -> str:
    return "(not kept)" if reply is None else " ".join(reply.split())[:_MOST_SHOWN_CHARS]


def _questions_words(name: str | None) -> str:
    return _QUESTIONS.get(name) or f"facts in {number(int(str(name).rpartition(' ')[2]))} tokens"


def _flaws_among(check: Check, flaws: Sequence[Flaw]) -> str:
    return f"Of {number(check.replies)} replies, {flaw_words({flaw: check.flaws[flaw] for flaw in flaws})}."


def _fault_words(check: Check, fault: Fault) -> str:
    return {
        Fault.FOREIGN_TEXT: f"{_flaws_among(check, [Flaw.FOREIGN_TEXT])} One user can be shown another's words.",
        Fault.NONSENSE: _flaws_among(check, [Flaw.GARBLED, Flaw.REPETITION]),
        Fault.MOSTLY_BROKEN: "Most of a server's replies were empty, broken off or nonsense.",
    }[fault]


def _sides(contrast: Contrast) -> tuple[str, str]:
    own, other = _SIDES[contrast.suspect]
    return own.format(replica=contrast.replica or "the target"), other


def _drop_words(contrast: Contrast) -> str:
    own, other = _sides(contrast)
    return (
        f"{capitalised(own)}, {number(contrast.right)} of {number(contrast.asked)} were right for "
        f"{_questions_words(contrast.questions)}, against {percent(contrast.usual_share)} {other}."
    )


def _doubt_words(check: Check, doubt: CheckDoubt) -> str:
    unproven = " ".join(_drop_words(contrast) for contrast in check.contrasts if contrast.verdict is Verdict.UNKNOWN)
    weak = "A weak model and a broken one look alike here: give --against a check of a build that you trust."
    return {
        CheckDoubt.INTERRUPTED: "It was stopped before its end.",
        CheckDoubt.TOO_FEW_ANSWERS: f"Too few answers came to judge by. If the server is only slow: {_LONGER.lower()}",
        CheckDoubt.TOO_FEW_RIGHT: f"Too few were right for a drop to show. {weak}",
        CheckDoubt.REQUESTS_FAILED: f"{count(check.failed_requests, 'request')} failed ({check.first_error}).",
        CheckDoubt.STRAY_NONSENSE: f"{_flaws_among(check, FAILING_FLAWS)} That is too few to be sure of. {_LONGER}",
        CheckDoubt.OTHER_WORK: f"{_flaws_among(check, OTHER_WORK_FLAWS)} Ask the replica itself, within its context.",
        CheckDoubt.NOT_UNDER_LOAD: f"Too few answers came under load. Lower --users. Or: {_LONGER.lower()}",
        CheckDoubt.DEPTH_UNMEASURED: f"Too few answers came from a long context. Lower --depth. Or: {_LONGER.lower()}",
        CheckDoubt.FACTS_MISSED: f"Most facts in a long context were missed. {weak}",
        CheckDoubt.REPLICA_UNMEASURED: "A replica gave too few answers to judge it by.",
        CheckDoubt.CASES_LEFT: f"Some of your cases got no answer that could be judged. {_LONGER}",
        CheckDoubt.UNPROVEN_DROP: f"{unproven} That is too few to rule out chance.",
        CheckDoubt.NOTHING_IN_COMMON: "The earlier run has no right answers to the same questions.",
    }[doubt]


def changed_words(change: Changed) -> str:
    where = f" on {change.replica}" if change.replica else ""
    then = f"on {change.other_replica}" if change.other_replica else "in the earlier run"
    if change.moved_share is not None:
        return f"{percent(change.moved_share)} of the first token's probability{where} lies elsewhere than {then}."
    what = "a fixed prompt's count of tokens" if change.what == "prompt_tokens" else change.what
    return f"{what} is {change.now}{where}, and {change.before} {then}."


def _limits(check: Check) -> Iterator[str]:
    """What the check could not have seen."""
    if check.nonsense_rules_out is not None and check.verdict is not Verdict.FAIL:
        yield f"It rules out nonsense in over {percent(check.nonsense_rules_out)} of replies, with 95% confidence."
    depths = f"contexts of {listed(list(map(number, check.depths)))} tokens" if check.depths else "no long context"
    yield f"It tried {depths}, within the server's context and the time given."
    if not check.against:
        yield "Damage that spoils every answer alike shows only with --against an earlier check."
    if check.tools_refusal:
        yield f"Tool calls were not tried. The server said: {check.tools_refusal}"
    groups = dict.fromkeys(map(group_of, check.scores))
    never = [name for name in groups if not any(s.right for s in check.scores if group_of(s) == name)]
    if never and check.verdict is not Verdict.FAIL:
        yield f"No answer was right for {listed(list(map(_questions_words, never)))}, so no drop could show there."


def _right_of(scores: Sequence[Score]) -> str:
    return f"{number(sum(s.right for s in scores))} of {number(sum(s.asked for s in scores))}" if scores else ""


def _scores_table(check: Check) -> Table:
    replicas = sorted({score.replica for score in check.scores if score.replica})
    replicas = replicas if len(replicas) > 1 else []
    rows = []
    for name in dict.fromkeys(map(group_of, check.scores)):
        own = [score for score in check.scores if group_of(score) == name]
        parts = [[s for s in own if not s.is_loaded], [s for s in own if s.is_loaded], [s for s in own if s.is_warm]]
        parts += [[score for score in own if score.replica == replica] for replica in replicas]
        rows.append([_questions_words(name), *map(_right_of, parts)])
    return Table(["question", "alone", "under load", "from the cache", *replicas], rows)


def _is_shown(contrast: Contrast, contrasts: Sequence[Contrast]) -> bool:
    """A kind of question that passed is not shown if there is a row for all the questions together."""
    wholes = {(other.suspect, other.replica) for other in contrasts if other.questions is None}
    is_a_part = contrast.questions not in (None, Skill.CASE) and (contrast.suspect, contrast.replica) in wholes
    return contrast.verdict is not Verdict.PASS or not is_a_part


def _contrast_row(contrast: Contrast) -> list[str]:
    own, other = _sides(contrast)
    return [
        own,
        _questions_words(contrast.questions),
        f"{number(contrast.right)} of {number(contrast.asked)}",
        other,
        percent(contrast.usual_share),
        count(math.ceil(100 * contrast.rules_out), "point") if contrast.verdict is Verdict.PASS else "",
        TonedText(contrast.verdict, TONES[contrast.verdict]),
    ]
