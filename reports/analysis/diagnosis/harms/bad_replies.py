"""A spell in which replies came and were nonsense, and what set those requests apart from the sound ones."""

from collections import Counter

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.errors import confined_to
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from reports.analysis.diagnosis.traffic import Traffic
from telemetry.records import Flaw
from telemetry.scan import Floats, Indexes, median
from telemetry.service.requests import UNNAMED
from telemetry.service.spells import Sign, Spell

_ROUNDING_S = 0.002
# A figure sets the flawed requests apart if nine in ten of them lie above three in four of the sound ones.
_FLAWED_PERCENTILE = 10
_SOUND_PERCENTILE = 75


class Above(Struct):
    """The medians of a figure in which the flawed requests stood above the sound ones."""

    flawed: float
    sound: float


class BadReplies(Struct):
    flaws: dict[Flaw, int]
    requests: int  # with the sound ones of that time. Of a canary, its probes
    is_by_canary: bool
    came_back: bool
    replica: str | None = None  # if they were confined to one
    client: str | None = None  # if they were confined to one
    prompt_tokens: Above | None = None
    cached_tokens: Above | None = None
    in_flight: Above | None = None


def bad_replies_harm(context: CheckContext, spell: Spell) -> Harm:
    is_by_canary, failures = spell.sign is Sign.CANARY, context.failures
    with_edges = replace(spell, start_s=spell.start_s - _ROUNDING_S, end_s=spell.end_s + _ROUNDING_S)
    rows = np.empty(0, np.intp) if is_by_canary else context.open_in(with_edges, failures)
    if is_by_canary:
        facts = _of_a_canary(context, spell)
        columns, table = "ts, replica, skill, is_right, flaw, expected, reply", "probes"
    else:
        facts = _of_requests(context, spell, rows[failures.flaw[rows] != UNNAMED])
        columns, table = "sent_at, backend, client, flaw, prompt_tokens, cached_tokens, output_tokens", "requests"
    start_s, end_s, kind = spell.start_s, spell.end_s, HarmKind.OUTAGE if spell.is_outage else HarmKind.ERRORS
    query = context.evidence(columns, table, start_s, end_s, order="1")
    finding = Finding(FindingCode.BAD_REPLIES, start_s, end_s, facts, query, facts.replica or facts.client)
    return Harm(kind, spell.lane.service, facts.replica, start_s, end_s, finding, spell, failed=rows)


def _of_a_canary(context: CheckContext, spell: Spell) -> BadReplies:
    probes = context.during(spell.start_s - _ROUNDING_S, spell.end_s + _ROUNDING_S).table("probes")
    counts = context.db.tuples(
        f"""SELECT flaw, count(*) FROM {probes} WHERE is_alarming AND flaw NOT NULL AND replica = ?
            GROUP BY flaw ORDER BY 2 DESC, flaw""",
        spell.lane.replica,
    )
    flaws = {Flaw(flaw): count for flaw, count in counts}
    return BadReplies(flaws, spell.counted, is_by_canary=True, came_back=spell.is_over, replica=spell.lane.replica)


def _of_requests(context: CheckContext, spell: Spell, rows: Indexes) -> BadReplies:
    failures, traffic = context.failures, context.traffic
    meanwhile = context.on_service(spell.lane.service, traffic, traffic.sent_in(spell.start_s, spell.end_s))
    sound = meanwhile[traffic.is_ok[meanwhile]]
    counts = Counter(Flaw(failures.names["flaw"][place]) for place in failures.flaw[rows])
    flaws = {flaw: count * failures.stride for flaw, count in counts.most_common()}
    facts = BadReplies(flaws, spell.failed + spell.served, is_by_canary=False, came_back=False)
    if len(rows):
        facts.replica, facts.client = (confined_to(context, rows, sound, label) for label in ("replica", "client"))
        if len(sound) < FEWEST_REQUESTS:  # everything was flawed, so the other times must tell
            sound = context.on_service(spell.lane.service, traffic, np.flatnonzero(traffic.is_ok))
        facts.prompt_tokens = _above(failures.prompt_tokens[rows], traffic.prompt_tokens[sound])
        facts.cached_tokens = _above(failures.cached_tokens[rows], traffic.cached_tokens[sound])
        facts.in_flight = _above(_in_flight(traffic, failures.sent_s[rows]), _in_flight(traffic, traffic.sent_s[sound]))
    last_flaw_s = max(failures.end_s[rows], default=spell.end_s)
    facts.came_back = context.timeline.last_served_s(replace(spell.lane, replica=facts.replica)) > last_flaw_s
    return facts


def _in_flight(traffic: Traffic, at_s: Floats) -> Floats:
    sent, ended = np.searchsorted(traffic.sent_s, at_s, "right"), np.searchsorted(np.sort(traffic.end_s), at_s)
    return (sent - ended) * float(traffic.stride)


def _above(flawed: Floats, sound: Floats) -> Above | None:
    flawed, sound = (values[~np.isnan(values)] for values in (flawed, sound))
    if min(len(flawed), len(sound)) < FEWEST_REQUESTS or median(flawed) < 2 * median(sound):
        return None
    is_above = np.percentile(flawed, _FLAWED_PERCENTILE) > np.percentile(sound, _SOUND_PERCENTILE)
    return Above(median(flawed), median(sound)) if is_above else None
