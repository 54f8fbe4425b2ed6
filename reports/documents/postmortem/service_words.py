"""Findings about service that stopped."""

from reports.analysis.diagnosis.checks.proxy_lag import HealthSign, ProxyLag
from reports.analysis.diagnosis.checks.rotation import Rotation, RotationFailure, RotationSign
from reports.analysis.diagnosis.harms.cold_start import ColdStart
from reports.analysis.diagnosis.harms.long_prefill import LongPrefill
from reports.analysis.diagnosis.harms.unserved import (
    AllFrozen,
    AllUnhealthy,
    LogGap,
    LoggedHang,
    ProxyRefusals,
    SilentBoard,
    Stall,
    Unserved,
)
from reports.analysis.diagnosis.traffic import UNANSWERED_KIND
from reports.charts.panels import Panel
from reports.documents.postmortem.error_words import MOST_NAMED, how_they_failed
from reports.documents.postmortem.flags import Option
from reports.documents.postmortem.wording import Wording, WordingContext, words_for
from reports.words import capitalised, count, listed, number, percent, span
from telemetry.records import Outcome

_SILENT_BOARD = "Alert when jobs start and none is answered: the socket and its stats stay up, so a ping shows nothing."
_SUPERVISE = "Have a supervisor restart the chat server, and alert on its port."
_IN_TURN = "Restart replicas one at a time, waiting for /health, and plan for a gap as long as one copy's start."
_PROBE = (
    "Probe each replica with a real one-token request, and restart it when that hangs: /health passes on a hung engine."
)
_HUNG = "the server took requests and did not answer"


def _outage(
    context: WordingContext,
    reason: str,
    observed: str,
    inferred: str | None,
    remedy: str,
    panel: Panel = Panel.OUTCOMES,
) -> Wording:
    title = f"nothing was served for {context.lasting}"
    return Wording(title=title, reason=reason, observed=observed, inferred=inferred, remedy=remedy, panel=panel)


@words_for.register
def _unserved(facts: Unserved, context: WordingContext) -> Wording:
    failed = facts.denied - facts.held
    observed = f"{count(facts.held, 'request')} waited through it without an answer."
    if facts.failures:
        observed = f"{count(failed, 'request')} failed, {how_they_failed(facts.failures)}."
        if facts.caught_in_flight:
            observed += f" {number(facts.caught_in_flight)} of them had been sent before it began."
        if facts.held:
            observed += f" {number(facts.held)} more waited through it."
    if facts.stray_successes:
        observed += f" Only {number(facts.stray_successes)} got through."
    if not facts.came_back:
        observed += " Service had not returned by the end of this span."
    commonest, remedy = next(iter(facts.failures), Outcome.TIMEOUT), _SILENT_BOARD if context.is_fpga else _IN_TURN
    if commonest in (Outcome.TIMEOUT, UNANSWERED_KIND, "HTTP 504") or (facts.was_silent and facts.held > failed):
        inferred = f"{capitalised(_HUNG)}: it was hung, not down."
        return _outage(context, _HUNG, observed, inferred, _SILENT_BOARD if context.is_fpga else _PROBE)
    if commonest == Outcome.CONNECT_ERROR:
        inferred = "Nothing was listening: the server itself was down."
        return _outage(context, "nothing was listening", observed, inferred, _SUPERVISE if context.is_fpga else remedy)
    if facts.had_no_replica:
        inferred = "The proxy was up, and had no replica that it could use."
        return _outage(context, "the proxy had no replica that it could use", observed, inferred, remedy)
    if commonest == Outcome.EMPTY and context.is_fpga:
        inferred = "The server was up, and the board behind it was not."
        return _outage(context, "the board did not answer its server", observed, inferred, remedy)
    if commonest.startswith("HTTP 4"):
        inferred = "The server was up, and turned everybody away. Its key, its models or its limits may have changed."
        remedy = "Read the refusal's text in a client's log, and check that the gateway still has that model and key."
        return _outage(context, f"every request was refused with {commonest}", observed, inferred, remedy)
    return _outage(context, f"every request ended with {commonest}", observed, None, remedy)


@words_for.register
def _silent_board(facts: SilentBoard, context: WordingContext) -> Wording:
    observed = (
        f"The server started {count(facts.unanswered_jobs, 'job')} and answered none, while its sockets stayed open."
    )
    inferred = "The board was unreachable. Visitors got silence or empty replies, and no error."
    return _outage(context, "the board did not answer its server", observed, inferred, _SILENT_BOARD)


@words_for.register
def _log_gap(_: LogGap, context: WordingContext) -> Wording:
    observed = "The server's log has no line for that time, and its counters then start from zero."
    return _outage(context, "the chat server was not running", observed, "The chat server was not running.", _SUPERVISE)


@words_for.register
def _all_unhealthy(_: AllUnhealthy, context: WordingContext) -> Wording:
    observed, inferred = "Every watched replica failed its health check.", "Any request then would have failed."
    return _outage(context, "no replica passed its health check", observed, inferred, _IN_TURN, Panel.LOAD)


@words_for.register
def _all_frozen(facts: AllFrozen, context: WordingContext) -> Wording:
    names = facts.frozen_replicas
    who = listed(names) if len(names) <= MOST_NAMED else f"all {len(names)} watched replicas"
    observed = f"On {who}, {count(facts.running, 'running request')} got no token, and the KV cache stood still."
    reason = f"{who} froze while /health still passed"
    return _outage(context, reason, observed, "A replica that is not watched may have served.", _PROBE, Panel.LOAD)


@words_for.register
def _logged_hang(facts: LoggedHang, context: WordingContext) -> Wording:
    held = count(facts.running, "running request") if facts.running else "its requests"
    observed = f"By the server's own log, its engine gave {held} no token."
    if facts.gpu_power_w and facts.gpu_power_before_w and facts.gpu_busy_share is not None:
        observed += (
            f" The GPU was {percent(facts.gpu_busy_share)} busy meanwhile, and drew {number(facts.gpu_power_w)} W, "
            f"against {number(facts.gpu_power_before_w)} W before."
        )
    if not facts.came_back:
        observed += " It had not recovered when the log ends."
    return _outage(
        context, "the engine hung", observed, "A replica with no log here may have served.", _PROBE, Panel.LOAD
    )


@words_for.register
def _proxy_refusals(facts: ProxyRefusals, context: WordingContext) -> Wording:
    observed = f"The proxy refused {count(facts.denied, 'request')} for want of a live replica."
    inferred = "Without the access log, requests that got through meanwhile cannot be seen."
    return _outage(context, "the proxy had no replica that it could use", observed, inferred, _IN_TURN)


@words_for.register
def _stall(facts: Stall, context: WordingContext) -> Wording:
    observed = "Its gauges showed requests running, while its counters and its KV cache stood still."
    if facts.held:
        observed = (
            f"It held {count(facts.held, 'request')} with no output, "
            f"while the others served {number(facts.served_elsewhere)}."
        )
    if facts.failed_scrapes:
        observed += f" It failed {count(facts.failed_scrapes, 'health check')} meanwhile."
    return Wording(
        title=f"{context.subject} gave no output for {context.lasting}",
        reason=f"{context.subject} stalled{' while the others served' if facts.served_elsewhere else ''}",
        observed=observed,
        inferred="It was frozen or hung. It still took connections, so the proxy went on using it.",
        remedy=f"Read the journal and kernel log of {context.subject} for a pause, swapping or a hung GPU. {_PROBE}",
        panel=Panel.LOAD,
    )


@words_for.register
def _proxy_lag(facts: ProxyLag, context: WordingContext) -> Wording:
    inferred = "After max_fails failures nginx bars a replica for fail_timeout, and never checks on it meanwhile."
    remedy = (
        "Lower fail_timeout in the upstream block (2s works), "
        "or set max_fails=0, or reload nginx when a replica is back."
    )
    proxy = "nginx" if facts.by_nginx else "the proxy"
    if not facts.by_nginx:
        inferred = "The proxy bars a replica that has failed, until enough health checks pass or a set time is up."
        remedy = (
            "Have it check more often: inter and rise in HAProxy, health_interval and fail_duration in Caddy, "
            "healthCheck.interval in Traefik."
        )
    elif facts.finished_meanwhile >= 2:
        inferred += " Successes were mixed with the 502s, so each nginx worker was keeping its own bar."
        remedy += " Add a 'zone' to the block, so that the workers share one."
    elif facts.longest_meanwhile_ms:
        inferred += (
            " It then lets one trial request through, and lifts the bar only when that ends; "
            f"here it took {span(facts.longest_meanwhile_ms / 1000)}."
        )
    source = {
        HealthSign.NOTE: "the events say",
        HealthSign.HEALTH_CHECK: "its /health shows",
        HealthSign.SERVER_LOG: "its own log shows",
        HealthSign.SERVED_REQUEST: "a request that it served shows",
    }[facts.healthy_by]
    lag = f"at least {context.lasting}" if facts.healthy_by is HealthSign.SERVED_REQUEST else context.lasting
    return Wording(
        title=f"{proxy} went on refusing requests for {lag} after a replica was healthy",
        observed=(
            f"{context.subject or 'A replica'} was healthy at {context.clock(context.finding.start_s)}, as {source}. "
            f"{'nginx' if facts.by_nginx else 'The proxy'} then refused {count(facts.refused, 'more request')}, "
            f"until {context.clock(context.finding.end_s)}."
        ),
        inferred=inferred,
        remedy=remedy,
        panel=Panel.OUTCOMES,
    )


@words_for.register
def _rotation(facts: Rotation, context: WordingContext) -> Wording:
    ending = "failed after" if facts.failure else "took"
    if facts.seen_by is RotationSign.LOGGED_START_ONLY:
        ending = "had not ended after"
    observed = {
        RotationSign.LOGGED: "The rotation log shows its start and its end, by another machine's clock.",
        RotationSign.LOGGED_START_ONLY: "The rotation log shows its start, and no end.",
        RotationSign.NEW_NAME: "The server restarted, and its stats then named another model.",
    }[facts.seen_by]
    if facts.phases_s:
        observed += f" Its phases: {listed([f'{name} {span(seconds)}' for name, seconds in facts.phases_s.items()])}."
    inferred = "The board holds one model, so every visitor waited at the same time."
    remedy = (
        "Rotate less often, or when few are connected. "
        "Most of the wall is not the FPGA's reload, so shorten the other steps."
    )
    if facts.failure:
        observed += {
            RotationFailure.PORT_DOWN: " The board's port stayed down.",
            RotationFailure.UNREACHABLE: " The activation failed: the board was unreachable.",
            RotationFailure.BAD_HEALTH: f" The activation failed: {facts.health}.",
            RotationFailure.OVERDUE: " It should have ended long before.",
        }[facts.failure]
        inferred = "The board was probably left without a working model."
        remedy = "Make the rotation fall back to the last good model when its health check fails."
    title = f"the rotation to {context.subject} {ending} {context.lasting}"
    reason = title if facts.failure else f"the board was rotating to {context.subject}"
    return Wording(
        title=title, reason=reason, observed=observed, inferred=inferred, remedy=remedy, panel=Panel.OUTCOMES
    )


@words_for.register
def _long_prefill(facts: LongPrefill, context: WordingContext) -> Wording:
    prompt = f"one prompt of {count(facts.prompt_tokens, 'token')}"
    sender = f" It came from {context.subject}." if context.finding.subject else ""
    return Wording(
        title=f"{prompt} held up {count(facts.held, 'other request')} for {context.lasting}",
        reason=f"{prompt} from {context.subject} held them up" if context.subject else f"{prompt} held them up",
        observed=(
            f"Little or nothing came out meanwhile. The usual prompt has {number(facts.usual_prompt_tokens)}.{sender}"
        ),
        inferred="The server was at work, and not hung.",
        remedy=(
            f"Have the server take long prompts in smaller pieces with {context.flag(Option.PIECE)}, "
            "or send them to a replica of their own."
        ),
        panel=Panel.LATENCY,
    )


@words_for.register
def _cold_start(facts: ColdStart, _: WordingContext) -> Wording:
    idle = f"after {span(facts.least_idle_s)} or more of idleness" if facts.least_idle_s else "at its first request"
    return Wording(
        title=f"the server took about {span(facts.wait_s)} to wake, {count(facts.starts, 'time')}, {idle}",
        observed=(
            f"{count(facts.starts, 'request')} that found it idle for longest waited {span(facts.wait_s)} more than "
            f"usual. After up to {span(facts.warm_idle_s)} of idleness it answered as usual."
        ),
        inferred="The model was unloaded, or its server was stopped, while nobody used it.",
        remedy=(
            "Keep the model loaded: OLLAMA_KEEP_ALIVE=-1 in Ollama, no ttl in llama-swap, "
            "no --sleep-idle-seconds in llama.cpp."
        ),
        panel=Panel.TTFT,
    )
