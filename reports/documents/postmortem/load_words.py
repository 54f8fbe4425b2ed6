"""Findings about load and speed."""

from reports.analysis.diagnosis.blame import Unexplained
from reports.analysis.diagnosis.causes.cache_loss import CacheLoss
from reports.analysis.diagnosis.causes.heavier_requests import HeavierRequests, Size
from reports.analysis.diagnosis.causes.lost_capacity import LostCapacity
from reports.analysis.diagnosis.causes.network_delay import NetworkDelay
from reports.analysis.diagnosis.causes.noisy_client import NoisyClient
from reports.analysis.diagnosis.causes.slowdown import Slowdown
from reports.analysis.diagnosis.causes.traffic_surge import Surge
from reports.analysis.diagnosis.checks.backlog import Saturation
from reports.analysis.diagnosis.checks.bypass import Bypass
from reports.analysis.diagnosis.checks.drafts import DraftCollapse
from reports.analysis.diagnosis.checks.imbalance import Imbalance
from reports.analysis.diagnosis.checks.kv_pressure import KvPressure
from reports.analysis.diagnosis.checks.past_knee import PastKnee
from reports.analysis.diagnosis.lanes import Measure
from reports.charts.panels import Panel
from reports.documents.postmortem.flags import Option
from reports.documents.postmortem.wording import Wording, WordingContext, times, words_for
from reports.words import capitalised, count, listed, ms, number, percent
from telemetry.signals import KV_USED

_CAP_THE_LOAD = (
    "Find the safe level with 'tidegauge ceiling', and cap the load there (--max-clients, or limit_conn) or add a copy."
)
SIZES = {
    Size.PROMPT_TOKENS: ("prompts", "tokens"),
    Size.OUTPUT_TOKENS: ("replies", "tokens"),
    Size.REQUEST_BYTES: ("requests", "bytes"),
    Size.BODY_BYTES: ("replies", "bytes"),
}
_MEASURED = {
    Measure.REPLY: "A reply",
    Measure.FIRST_TOKEN: "The first token",
    Measure.PACE: "Each token",
    Measure.COMPUTE: "Each job, by the server's own clock,",
}


@words_for.register
def _slowdown(facts: Slowdown, context: WordingContext) -> Wording:
    who, normal = context.subject or "the server", facts.normal_replicas
    became = "grew steadily to be" if facts.is_creep else "was"
    reason = f"{who} {became} {times(facts.factor)} slower than usual at the same load"
    observed = (
        f"{_MEASURED[facts.measure]} took {times(facts.factor)} as long as "
        f"usual at the same load{' by the end' if facts.is_creep else ''}."
    )
    if normal:
        reason += f"; {listed(normal)} {'were' if normal[1:] else 'was'} normal"
    inferred = (
        f"{capitalised(who)} itself {'grew steadily' if facts.is_creep else 'became'} slower. "
        "More load was not the reason."
    )
    if not facts.sizes_known:
        inferred += " The size of the requests is not fully known, so larger ones would look the same."
    if facts.may_be_the_cache:
        inferred += " Nothing says how much of the prompts was cached, so a lost cache would look the same."
    remedy = f"Look on the host of {who} for another job on its GPU or CPU, for throttling and for swapping."
    if context.is_fpga:
        remedy = "Check the board's clock and temperature, and the link from the chat server to it."
    elif facts.is_creep:
        remedy = f"Look on the host of {who} for heat or memory that builds up. Restart it while another copy serves."
    title = f"{who} {'grew steadily' if facts.is_creep else 'was'} slower for {context.lasting}"
    return Wording(title=title, reason=reason, observed=observed, inferred=inferred, remedy=remedy, panel=Panel.LATENCY)


@words_for.register
def _surge(facts: Surge, _: WordingContext) -> Wording:
    rates = f"from {number(facts.requests_per_s_before)} to {number(facts.requests_per_s_during)} a second"
    clients = f", from {count(facts.clients, 'client')}" if facts.clients else ""
    return Wording(
        title=f"requests rose {rates}",
        observed=f"Requests rose {rates}{clients}.",
        inferred="The server was busier. No one client could be told apart as the source.",
        remedy=_CAP_THE_LOAD,
        panel=Panel.LATENCY,
    )


@words_for.register
def _noisy_client(facts: NoisyClient, context: WordingContext) -> Wording:
    return Wording(
        title=f"one client, {context.subject}, brought most of the added work",
        observed=(
            f"It sent {count(facts.requests, 'request')}. Its share of the work, as far as sizes are known, "
            f"went from {percent(facts.share_before)} to {percent(facts.share_during)}."
        ),
        inferred="The server was busier, and everybody else waited behind that client.",
        remedy=f"Limit the rate or the connections of {context.subject}, or move its work to a quiet hour.",
        panel=Panel.LATENCY,
    )


@words_for.register
def _heavier(facts: HeavierRequests, _: WordingContext) -> Wording:
    what, unit = SIZES[facts.size]
    grew = f"{what} grew from {number(facts.mean_before)} to {number(facts.mean_during)} {unit} on average"
    return Wording(
        title=grew,
        observed=f"{capitalised(grew)}.",
        inferred=(
            "The server was busier: each request was more work, which counted for more than any change in their number."
        ),
        remedy=(
            f"Find what made the {what} longer, "
            "and cap their length or size the server for them with 'tidegauge ceiling'."
        ),
        panel=Panel.LATENCY,
    )


@words_for.register
def _cache_loss(facts: CacheLoss, _: WordingContext) -> Wording:
    fell = (
        f"the cached share of prompts fell from {percent(facts.cached_share_before)} "
        f"to {percent(facts.cached_share_during)}"
    )
    return Wording(
        title=fell,
        observed=f"{capitalised(fell)}.",
        inferred="What had come from the prefix cache was computed again for each request.",
        remedy=(
            "Look for a line that changes, such as the time, near the top of a prompt that requests share. For the "
            "turns of a session, 'tidegauge report' says why the cache missed: a prompt that changed, a move to "
            "another replica, or a cache that was full or turned off."
        ),
        panel=Panel.TTFT,
    )


@words_for.register
def _lost_capacity(facts: LostCapacity, context: WordingContext) -> Wording:
    return Wording(
        title=f"{context.subject} took no requests, which left them all to the others",
        observed=(
            f"It usually takes {percent(facts.usual_share)} of the requests, and took none of {number(facts.requests)}."
        ),
        inferred="It was down, or the proxy had stopped using it.",
        remedy=(
            f"Read the proxy's log and its upstream block for why it left {context.subject} out, "
            "and that replica's journal."
        ),
        panel=Panel.LOAD,
    )


@words_for.register
def _network_delay(facts: NetworkDelay, context: WordingContext) -> Wording:
    where = f"on the way to or from {context.subject or 'the server'}"
    others = f" {listed(facts.normal_replicas)} had no such delay." if facts.normal_replicas else ""
    return Wording(
        title=f"each request lost {ms(facts.added_ms)} {where}",
        observed=(
            f"First tokens came {ms(facts.added_ms)} late, whatever the prompt, and the rest kept their pace.{others}"
        ),
        inferred="That time was spent outside the engine: in the network, a proxy, or the server's own front end.",
        remedy=f"Time a ping and a request for /health {where}, and look for a slow link, a VPN or a busy proxy.",
        panel=Panel.TTFT,
    )


@words_for.register
def _draft_collapse(facts: DraftCollapse, context: WordingContext) -> Wording:
    fell = (
        f"draft acceptance fell from {percent(facts.accepted_share_before)} to {percent(facts.accepted_share_during)}"
    )
    return Wording(
        title=fell,
        observed=f"On {context.subject or 'the server'}, {fell} for {context.lasting}.",
        inferred="Each step still paid for its drafts, and gained little more than one token.",
        remedy=(
            "Restart that replica. If it happens again, draft fewer tokens or turn speculation off, "
            "and report it upstream."
        ),
        panel=Panel.TOKENS,
    )


@words_for.register
def _unexplained(facts: Unexplained, context: WordingContext) -> Wording:
    return Wording(
        title=f"requests were slow for {context.lasting}, and no cause was found",
        observed=f"In a replay, all that was seen to change explains {percent(facts.explained_share)} of the delay.",
        remedy=(
            "Collect more for next time: each request's tokens and replica, "
            "and readings of each replica, its host and its GPU (--replica, --node and --gpu)."
        ),
        panel=Panel.LATENCY,
    )


def _queue_as_seen(facts: Saturation) -> str:
    if facts.most_waiting is not None:
        return f"Up to {number(facts.most_waiting)} requests waited in the replicas' queues."
    if facts.busy_share is None:
        waits = f"from {ms(facts.usual_wait_ms)} to {ms(facts.wait_ms)}"
        return f"The median wait for an answer rose {waits}, over {count(facts.requests, 'request')}."
    seen = f"The board was busy {percent(facts.busy_share)} of the time"
    seen += f", with up to {count(facts.typists, 'visitor')} typing." if facts.typists else "."
    if facts.worst_rollup_ms:
        seen += (
            f" Its own rollups put the median latency at {ms(facts.worst_rollup_ms)}, "
            f"against {ms(facts.best_rollup_ms)} at best."
        )
    return seen


@words_for.register
def _saturation(facts: Saturation, context: WordingContext) -> Wording:
    observed, inferred = _queue_as_seen(facts), "Requests came faster than they were served, and queued."
    if who := facts.load_from:
        observed += (
            f" The load came from {count(who.visitors, 'visitor')}; "
            f"the busiest, {who.visitor}, sent {percent(who.share)}."
        )
    if (burst := context.heaviest_burst) and facts.heaviest_burst_was_the_cause is False:
        inferred += (
            f" The heaviest burst ({burst.visitor}, from {context.clock(burst.start.timestamp())}) was not the cause."
        )
    limit_one_client = f"Limit the rate of {context.subject}, or move its work to a quiet hour."
    return Wording(
        title=f"requests queued for {context.lasting}",
        reason="more were open than the server could serve at once",
        observed=observed,
        inferred=inferred,
        remedy=limit_one_client if context.subject else _CAP_THE_LOAD,
        panel=Panel.LATENCY if facts.requests else Panel.LOAD,
    )


@words_for.register
def _bypass(facts: Bypass, context: WordingContext) -> Wording:
    sender = "the proxy" if facts.by_proxy_log else "we"
    return Wording(
        title=f"{context.subject} served {count(facts.excess, 'request')} that did not come through the proxy",
        observed=f"Its own counter rose by {number(facts.served)}, while {sender} sent it {number(facts.sent)}.",
        inferred="A client has this machine's address. The proxy cannot see that load, so it cannot balance it.",
        remedy=(
            "Point that client at the proxy. "
            "Keep the machines' own addresses for health and metrics, and firewall them."
        ),
        panel=Panel.LOAD,
    )


@words_for.register
def _imbalance(facts: Imbalance, context: WordingContext) -> Wording:
    most, least = (number(round(load, 1)) for load in (facts.mean_load, facts.least_mean_load))
    return Wording(
        title=f"{context.subject} was loaded for {context.lasting} while another replica had room",
        observed=f"It held {most} requests on average, and the least loaded replica {least}.",
        inferred="Either the proxy could not see this load, or it was not using the other replica.",
        remedy=(
            "Send every client through the proxy, and check that its upstream block has least_conn, "
            "a zone and every replica."
        ),
        panel=Panel.LOAD,
    )


@words_for.register
def _kv_pressure(facts: KvPressure, context: WordingContext) -> Wording:
    preempted = "" if facts.preemptions is None else f", with {count(facts.preemptions, 'preemption')}"
    failed = f"{count(facts.failed, 'request')} failed"
    title, observed = f"{context.subject} ran short of KV cache for {context.lasting}", []
    if facts.kv_used_max is not None:
        observed.append(f"KV use reached {percent(facts.kv_used_max)}{preempted}.")
    if facts.logged:
        observed.append(f"Its log says '{facts.logged}'.")
    if facts.failed:
        observed.append(f"By that log, {failed}.")
        title += f", and {failed}"
    return Wording(
        title=title,
        observed=" ".join(observed),
        inferred="New requests wait for space or are refused, and a preempted one has its prompt computed again.",
        remedy=(
            f"Lower {context.flag(Option.SEATS)}, "
            f"or raise {context.flag(Option.MEMORY)} if the host has memory to spare."
        ),
        panel=KV_USED,
    )


@words_for.register
def _past_knee(facts: PastKnee, context: WordingContext) -> Wording:
    return Wording(
        title=f"{context.subject} did less work with more requests at once",
        observed=(
            f"It gave {number(facts.best_tokens_per_s)} tokens/s with {number(facts.best_running)} requests running, "
            f"and {number(facts.tokens_per_s)} with {number(facts.running)}."
        ),
        inferred="If the traffic was alike at both times, the extra requests slowed all of them down.",
        remedy=(
            f"Set {context.flag(Option.SEATS)} near {number(facts.best_running)}, "
            "and confirm with 'tidegauge ceiling' on your own traffic."
        ),
        panel=Panel.TOKENS,
    )
