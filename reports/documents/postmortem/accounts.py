"""What was ruled out, what could not be checked, and why a span is not called quiet."""

from reports.analysis.diagnosis.codes import Doubt, Need, Reason
from reports.analysis.diagnosis.codes import FindingCode as Code
from reports.analysis.diagnosis.findings import NotChecked, RuledOut
from reports.analysis.diagnosis.postmortem import Diagnosis
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from reports.analysis.diagnosis.unknowns import SLOW_CAUSES, stray_failures
from reports.documents.flaws import flaw_words
from reports.documents.phrases import hidden_failure_words
from reports.documents.postmortem.sentences import clock_of
from reports.words import count, listed, number, percent, span
from telemetry.records import WITHOUT_OWN_ROWS

_SCRAPE = "each replica's own /metrics (--replica on a run, or 'tidegauge watch')"
_REQUESTS = "requests (a run, a recording or an access log)"
_NAMING_LOG = "an access log that names each request's replica ($upstream_addr in nginx)"
_NEEDS = {
    Need.ACCESS_LOG_FOR_OTHERS: (
        "the proxy's access log: every replica served requests that were not ours, through it or not"
    ),
    Need.CACHED_TOKENS: f"replies that count their cached tokens, or {_SCRAPE}",
    Need.CHECKED_REPLIES: "replies whose text was checked, or a --canary",
    Need.CLEARER_SPAN: (
        "more requests, or more of each one's figures: something was slow or failed, and this may have had a part"
    ),
    Need.CLIENTS: "requests from more than one known client",
    Need.CLOSER_REQUESTS: "the proxy's error log, and requests under 35 s apart while the 502s last",
    Need.COUNTERS_AND_BACKENDS: f"both {_SCRAPE} with a request counter, and {_NAMING_LOG}",
    Need.DRAFT_COUNTS: f"a server that speculates, and its log or {_SCRAPE}",
    Need.FIRST_TOKENS: "the times of first tokens or of headers ($upstream_header_time in nginx)",
    Need.FPGA_LOG: "the server's per-second log",
    Need.GPU_CLOCKS: "a GPU's clock and use while it is busy (--gpu, or a log of 'nvidia-smi --query-gpu')",
    Need.GPU_PROCESSES: "the processes on each GPU (--gpu local, or a log of 'nvidia-smi --query-compute-apps')",
    Need.KV_READINGS: f"KV use from {_SCRAPE}",
    Need.MATCHING_ADDRESSES: "--replica addresses written as in the proxy's log, so that the two can be matched",
    Need.NODE_EXPORTER: "each host's node_exporter (--node)",
    Need.PROXY_LOGS: f"the proxy's error log, or {_NAMING_LOG}",
    Need.READINGS: _SCRAPE,
    Need.READINGS_OR_BACKENDS: f"{_SCRAPE}, or {_NAMING_LOG}",
    Need.READINGS_OR_JOURNAL: f"{_SCRAPE}, the server's own log, or 'journalctl -o json'",
    Need.REPLICAS_NAMED: (
        "timed requests that name two or more replicas ($upstream_addr), or each replica's own /metrics"
    ),
    Need.REQUESTS: _REQUESTS,
    Need.REQUESTS_BESIDES_HEALTH: "requests: /health always passed somewhere, but it passes on a hung engine too",
    Need.REQUESTS_OR_FPGA_LOG: f"{_REQUESTS}, or the FPGA server's per-second log",
    Need.ROTATION_LOG: "the rotation's event log",
    Need.SERVERS_FACTS: "what each replica says of itself (--replica on a run or a recording, or 'tidegauge watch')",
    Need.SERVERS_LOG: "the server's own log",
    Need.SIZES: "each request's size: its tokens, or $request_length in the log",
    Need.STREAMS: (f"at least {FEWEST_REQUESTS} streamed replies with a first token after 100 ms"),
    Need.TIMED_REQUESTS: "more requests with their latency, enough for a doubling to show",
    Need.TIMED_REQUESTS_OR_GAUGES: "more requests with their latency, or the server's own gauges",
}
_MET_BY_RECORDING = (Need.CACHED_TOKENS, Need.CHECKED_REPLIES, Need.FIRST_TOKENS, Need.SIZES, Need.STREAMS)


def need_words(diagnosis: Diagnosis, item: NotChecked) -> str:
    match item.need:
        case Need.MENDED_CHECK:
            return f"a mended check: it crashed with {item.error}"
        case Need.RECOVERY_TIME:
            after = clock_of(diagnosis)(item.at_s or 0)
            return f"when a replica was healthy again after {after}: an events file, or {_SCRAPE}"
        case Need.LEVELS_OF_LOAD:
            scrape = "" if diagnosis.context.is_fpga else f", or {_SCRAPE}"
            return f"time at two or more levels of concurrency: 'tidegauge ceiling'{scrape}"
    could_record = item.need in _MET_BY_RECORDING and diagnosis.runs[0].source in WITHOUT_OWN_ROWS
    return _NEEDS[item.need] + ("; a run or 'tidegauge record' has them" if could_record else "")


def ruled_out_words(diagnosis: Diagnosis, item: RuledOut) -> str:
    limits, totals = diagnosis.context.limits, diagnosis.report.figures.totals
    first, second, *_ = (*item.figures, None, None)
    lasting = span(limits.sustained_s)
    failed = f"of {count(totals.requests, 'request')}, {number(totals.failed)} failed"
    match item.reason:
        case Reason.OTHER_CAUSE:
            return "it was not what lay behind any harm that was found"
        case Reason.OUTSIDE_THE_SPAN:
            return "it was found only outside this span"
        case Reason.SMALL_SHARE if first:
            return f"in a replay it explains {percent(first)} of a delay at most"
        case Reason.SMALL_SHARE:
            return "it did not change for the worse"
    never_slow = (
        f"replies were never {number(limits.least_factor)} times slower than usual for {lasting}, beyond chance "
        "and by enough to notice"
    )
    words = dict.fromkeys(SLOW_CAUSES, never_slow) | {
        Code.BAD_REPLIES: "there was no burst of garbled or looping replies, and no canary raised an alarm",
        Code.BUFFERING: f"the tokens of {count(first, 'stream')} came spread over time",
        Code.BYPASS: f"the replicas counted {number(first)} requests, and {number(second)} came through the proxy",
        Code.COLD_START: "the requests that found the server longest idle did not wait for it",
        Code.CONFIG_CHANGE: "no replica came back with another version, model file, context or number of slots",
        Code.DRAFT_COLLAPSE: "the share of drafts that were accepted never fell far below its usual",
        Code.ERRORS: f"{failed}, with no burst of them while others were served",
        Code.FAILED_START: "in the servers' own logs, no start was seen to fail",
        Code.GENERATOR_LIMITED: f"the busiest worker used {percent(first)} of a core and kept its schedule",
        Code.GPU_THROTTLED: f"each busy GPU kept near its usual clock, which was at least {number(first)} MHz",
        Code.IMBALANCE: f"no replica held {number(limits.imbalance_ratio)} times another's requests for {lasting}",
        Code.KV_PRESSURE: f"KV use peaked at {percent(first)}{', with no preemption' if second == 0 else ''}",
        Code.LONG_PREFILL: "no long prompt kept other requests waiting by itself",
        Code.MEMORY_PRESSURE: f"available memory never fell below {number(first)} GiB ({percent(second)})",
        Code.MIXED_COUNTERS: (
            "no URL that was scraped, and no proxy's log that was imported, shows /metrics read from several replicas"
        ),
        Code.OUTAGE: (
            f"{failed}, and service never stopped" if totals.requests else "the server answered the jobs that it began"
        ),
        Code.PAST_KNEE: "throughput did not fall at the higher levels of concurrency that were seen",
        Code.PROXY_LAG: f"no proxy went on refusing requests for {span(limits.proxy_lag_s)} after a replica's return",
        Code.RESTART: f"none shows in the counters or logs of {listed(diagnosis.context.replicas) or 'the server'}",
        Code.RESTART_LOOP: f"no server restarted {number(limits.loop_restarts)} times in a row",
        Code.ROTATION: "the rotation's log shows no switch, or the server had none of the restarts that one brings",
        Code.SATURATION: f"no queue lasted for {lasting}, as far as the requests' waits or the server's gauges show",
        Code.STALL: "no replica was seen to hold its requests without output while another served",
    }
    return words[item.code]


def _stray_failure_words(diagnosis: Diagnosis) -> str:
    if not (stray := stray_failures(diagnosis.report.figures, diagnosis.incidents)):
        return ""
    whose = f" for the model {stray.model}" if stray.model else ""
    where = " outside any incident" if diagnosis.incidents else ""
    return f"{count(stray.failed, 'request')}{whose} ({percent(stray.share)}) failed{where}"


def doubt_words(diagnosis: Diagnosis) -> list[str]:
    """A clause for each doubt, to follow "No incident was found, but"."""
    totals, generator = diagnosis.report.figures.totals, diagnosis.report.figures.generator
    words = {
        Doubt.NO_REQUESTS: "there are no requests here, so failed and slow ones could not be seen",
        Doubt.NO_TIMINGS: "the requests have no times, so slow ones could not be seen (log $request_time)",
        Doubt.TOO_FEW_REQUESTS: "too few requests were served for a slow spell to show",
        Doubt.ONE_CLIENT_SLOW: (
            "one client's requests were slow for a time, with no sizes and no other client to judge them by"
        ),
        Doubt.SLOW_SPELLS: (
            "some requests were about twice as slow as usual or worse, within what luck can do to this traffic"
        ),
        Doubt.SCATTERED_FAILURES: _stray_failure_words(diagnosis),
        Doubt.FLAWED_REPLIES: f"of the replies, {flaw_words(diagnosis.report.figures.flaws)}",
        Doubt.CANARY_UNANSWERED: "some of a canary's questions got no answer, as the report shows",
        Doubt.REQUESTS_STILL_OPEN: "the run is still going, and requests that have long been open are not counted yet",
        Doubt.REQUESTS_LEFT_HANGING: f"{count(totals.stalled, 'request')} had gone silent when the run ended",
        Doubt.GENERATOR_LIMITED: "the load generator was the limit, so the timings include its own delay",
        Doubt.RECORDS_MISSING: "some records are missing",
        Doubt.LONG_WAITS: "a few requests waited far longer than usual, while their server gave no output",
        Doubt.SERVER_WENT_SILENT: "a server's log has requests running at no tokens a second, as in a brief freeze",
        Doubt.INTERRUPTED: "the run was interrupted, so what followed was not seen",
        Doubt.CUT_BY_RECORDER: f"the recorder cut {number(generator.cut_replies)} of the replies when it stopped",
        Doubt.NOT_RECORDED: f"no recorder was running for {span(generator.unrecorded_s)} of this time",
        Doubt.ROWS_PRUNED: "earlier rows were pruned",
        Doubt.UNREAD_FAILURES: "requests that the recorder could not read failed, as its report shows",
        Doubt.HIDDEN_FAILURES: "; ".join(hidden_failure_words(diagnosis.report.figures.hidden_failures)),
        Doubt.GPU_ERRORS: "the kernel logged an error of a GPU (an Xid), as the timeline shows",
        Doubt.CHECK_CRASHED: "a check crashed",
    }
    return [words[doubt] for doubt in diagnosis.doubts]
