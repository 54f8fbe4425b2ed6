"""What was wrong with what the replies said, in words."""

from collections.abc import Iterator, Mapping

from reports.blocks import Block, Heading, Table, Text
from reports.words import count, listed, number
from telemetry.records import FAILING_FLAWS, Flaw
from telemetry.results import Figures

# Each follows "so many replies".
_WHAT_THEY_DID = {
    Flaw.FOREIGN_TEXT: "held another session's text",
    Flaw.GARBLED: "came garbled",
    Flaw.REPETITION: "repeated one token or looped",
    Flaw.BAD_VECTOR: "held a vector of nulls, NaN or zeros",
    Flaw.OTHER_MODEL: "came from another model",
    Flaw.PROMPT_CUT: "answered a prompt that had been cut",
    Flaw.LEAKED_MARKUP: "showed tool-call tags or special tokens",
    Flaw.WRONG_ANSWER: "gave a wrong answer",
}
REMEDIES = {
    Flaw.OTHER_MODEL: "Read the gateway's log for why the model that was asked for did not answer.",
    Flaw.PROMPT_CUT: "Raise the server's context length (OLLAMA_CONTEXT_LENGTH, for Ollama).",
    Flaw.LEAKED_MARKUP: "Check the server's tool parser and chat template.",
}
_LEFT_OUT = "They were not the work asked for, so the timings leave them out."


def flaw_words(counts: Mapping[Flaw, int]) -> str:
    """A clause, such as "3 came garbled and 1 gave a wrong answer"."""
    return listed([f"{number(amount)} {_WHAT_THEY_DID[flaw]}" for flaw, amount in counts.items() if amount])


def flaw_warnings(figures: Figures) -> Iterator[Text]:
    for flaw, amount in figures.flaws.items():
        if amount and flaw is not Flaw.WRONG_ANSWER:  # a check weighs those itself
            found = f"{number(amount)} of {number(figures.checked_replies)} replies {_WHAT_THEY_DID[flaw]}."
            yield Text(f"{found} {_what_follows(flaw, figures)}", "bad" if flaw in FAILING_FLAWS else "warn")
    for canary in figures.canaries:
        if canary.alarming:
            yield Text(f"{canary.replica} gave bad replies to {count(canary.alarming, 'canary probe')}.", "bad")


def _what_follows(flaw: Flaw, figures: Figures) -> str:
    if flaw is Flaw.PROMPT_CUT and (cut := figures.cut_prompts):
        sent = f"about {number(cut.sent_tokens_p50)}" if cut.sent_tokens_p50 else "far more"
        counted = f"The server counted {number(cut.counted_tokens_p50)} of {sent} prompt tokens."
        return f"{counted} {_LEFT_OUT} {REMEDIES[flaw]}"
    if flaw is Flaw.OTHER_MODEL:
        fallbacks = [
            f"{name.answered_by or 'another'} answered {count(name.requests, 'request')} for {name.asked}"
            for name in figures.other_names
            if name.fell_back
        ]
        return f"By a fallback, {listed(fallbacks)}. {_LEFT_OUT}"
    return REMEDIES.get(flaw, "They count as failed.")


def flaw_rows(figures: Figures) -> Iterator[list[str]]:
    """For the table of traffic."""
    if figures.checked_replies:
        yield ["Flawed", f"{number(sum(figures.flaws.values()))} of {number(figures.checked_replies)} replies checked"]
    if aliases := [f"{name.answered_by} for {name.asked}" for name in figures.other_names if not name.fell_back]:
        yield ["Answered under the name", listed(aliases)]


def canary_blocks(figures: Figures) -> Iterator[Block]:
    if figures.canaries:
        rows = [[c.replica, *map(number, (c.probes, c.right, c.unanswered, c.alarming))] for c in figures.canaries]
        yield from (Heading("Canaries"), Table(["replica", "probes", "right", "unanswered", "alarming"], rows))
