"""Findings about requests that failed while others were served."""

from reports.analysis.diagnosis.harms.errors import EndedBy, Errors, Pattern
from reports.analysis.diagnosis.traffic import UNANSWERED_KIND
from reports.charts.panels import Panel
from reports.documents.postmortem.flags import Option
from reports.documents.postmortem.wording import Wording, WordingContext, words_for
from reports.words import capitalised, count, listed, number, span

MOST_NAMED = 3  # replicas


def how_they_failed(failures: dict[str, int]) -> str:
    def way(kind: str) -> str:
        return "given up by their clients" if kind == UNANSWERED_KIND else f"with {kind}"

    ways = [f"{number(amount)} {way(kind)}" for kind, amount in list(failures.items())[:3]]
    return listed(ways) if ways[1:] else f"all {way(next(iter(failures)))}"


def _error_reason_and_remedy(facts: Errors, context: WordingContext) -> tuple[str, str]:
    kind = next(iter(facts.failures))
    who = {EndedBy.PROXY: "the proxy", EndedBy.SERVER: "the server"}.get(facts.made_by, "the server or its proxy")
    after = f" after {span(facts.limit_s)}" if facts.limit_s else ""
    return {
        Pattern.IDLE_RESET: (
            f"each was reset at once with {kind}, {span(facts.idle_s)} after a reply had ended, "
            "as when a server closes an idle connection just as it is used again",
            f"Have the proxy close idle connections first (in nginx's upstream block, a keepalive_timeout under "
            f"{span(facts.idle_s)}), or have the server keep them longer (VLLM_HTTP_TIMEOUT_KEEP_ALIVE in vLLM).",
        ),
        Pattern.RATE_LIMIT: (
            f"{who} refused them at once with {kind}, as a limit on rate or connections does",
            (
                "Raise the limit or give it a burst (in nginx, limit_req and limit_conn), "
                "or have clients wait and try again."
            ),
        ),
        Pattern.SIZE_LIMIT: (
            f"{who} refused them as too large, with {kind}",
            (
                f"Raise client_max_body_size in the proxy or {context.flag(Option.CONTEXT)} in the server, "
                "whichever refused them, or send less."
            ),
        ),
        Pattern.TIME_LIMIT: (
            f"{who} timed them out{after}",
            (
                "Raise the proxy's timeout (in nginx, "
                "proxy_read_timeout) above your longest reply, or have clients stream."
            ),
        ),
        Pattern.LOST_BATCHES: (
            "the board lost some batches, which the server answers with silence",
            "Read the chat server's own output for failed batches, and check its link to the board.",
        ),
        Pattern.NO_ANSWER: (
            f"no answer came, and their clients gave up{after}",
            (
                "Find them in the server's own log by their request ids. "
                "Scrape each replica with --replica to see which held them."
            ),
        ),
        Pattern.BAD_REQUEST: (
            f"{who} rejected them with {kind}",
            (
                "Read the rejection's text in the client's log: its key, "
                "model name or request is not what the server expects."
            ),
        ),
        Pattern.UNREACHABLE: (
            f"a replica could not be reached or broke off ({kind})",
            "Import the proxy's error log, and read the journal of the replica that it names.",
        ),
        Pattern.SERVER_ERROR: (
            f"{who} failed them with {kind}",
            "Read the server's own log from that time for the error, and for what was changed just before.",
        ),
    }[facts.pattern]


@words_for.register
def _errors(facts: Errors, context: WordingContext) -> Wording:
    reason, remedy = _error_reason_and_remedy(facts, context)
    shared = [f"nearly all came from {facts.client}"] if facts.client else []
    if facts.replica:
        shared.append(f"nearly all were on {facts.replica}")
    elif len(facts.replicas) > 1:
        are_few = len(facts.replicas) <= MOST_NAMED
        shared.append(f"they were on {listed(facts.replicas) if are_few else count(len(facts.replicas), 'replica')}")
    failed = f"{number(facts.failed)} of {count(facts.requests, 'request')} failed"
    observed = [f"{failed}, {how_they_failed(facts.failures)}.", *(f"{capitalised(clause)}." for clause in shared)]
    if facts.logged:
        observed.append(f"The proxy's log says '{facts.logged}'.")
    return Wording(
        title=f"{failed} in {context.lasting}",
        reason="; ".join([reason, *shared]),
        observed=" ".join(observed),
        inferred=f"{capitalised(reason)}.",
        remedy=remedy,
        panel=Panel.OUTCOMES,
    )
