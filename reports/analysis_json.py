"""Comparisons, nights, post-mortems and explanations as the JSON that is released. See `to_json.py`."""

import numpy as np

from reports.analysis.compare.changes import CONFIDENCE, Change
from reports.analysis.compare.paired import Pairing
from reports.analysis.compare.runs import Comparison
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.postmortem import Diagnosis
from reports.analysis.diagnosis.targets import TargetDiagnoses
from reports.analysis.explanation import Explanation, Pause
from reports.analysis.nights import JobResult
from reports.analysis.trends import NightRecord
from reports.documents.comparison import compared_at, comparison_warnings
from reports.documents.explanation import explanation_summary
from reports.documents.night import BASELINE_NOTES, night_news
from reports.documents.postmortem.accounts import need_words, ruled_out_words
from reports.documents.postmortem.sentences import incident_sentence, remedy_of, wording
from reports.to_json import JsonObject, attributes, encode, fields
from telemetry.units import iso


@encode.register
def _numpy_scalar(value: np.generic) -> object:
    return value.item()


# Comparisons and nights


@encode.register
def _change(change: Change) -> JsonObject:
    return {"metric": change.metric.key} | attributes(change, "a", "b", "change", "interval", "verdict")


@encode.register
def _pairing(pairing: Pairing) -> JsonObject:
    tallies = {tally.timing.key: attributes(tally, "slower_in_a", "slower_in_b") for tally in pairing.tallies}
    return {"requests": pairing.requests, **tallies}


@encode.register
def _comparison(comparison: Comparison) -> JsonObject:
    return attributes(
        comparison,
        "verdict",
        "measured",
        "a",
        "b",
        "min_change",
        "settings_that_differ",
        "ceilings",
        "server_changes",
        "by_kind",
        "by_model",
    ) | {
        "metrics": encode(comparison.changes),
        "confidence": CONFIDENCE,
        "compared_at": compared_at(comparison),
        "paired": encode(comparison.pairing),
        "prediction_errors": encode(comparison.prediction_errors),
        "warnings": list(comparison_warnings(comparison)),
    }


@encode.register
def _night_record(night: NightRecord) -> JsonObject:
    told_as_news = ["unmet_slos", "changes", "server_changes", "incidents", "remarks"]
    return fields(night, without=told_as_news) | {"news": list(night_news(night))}


@encode.register
def _job_result(job: JobResult) -> JsonObject:
    note = BASELINE_NOTES[job.baseline_state] if job.baseline_state else None
    return fields(job, without=["baseline_state"]) | {"baseline_note": note}


# Post-mortems


@encode.register
def _diagnosis(diagnosis: Diagnosis) -> JsonObject:
    numbered = list(enumerate(diagnosis.incidents, 1))
    findings = [(finding, number) for number, incident in numbered for finding in incident.longest_first]
    return {
        "summary": encode(diagnosis.report),
        **attributes(diagnosis, "runs", "impact", "headroom", "doubts"),
        "quiet": diagnosis.is_quiet,
        "incidents": [_incident(diagnosis, incident, number) for number, incident in numbered],
        "findings": [_finding(diagnosis, *pair) for pair in (*findings, *((f, None) for f in diagnosis.caveats))],
        "ruled_out": [{"code": i.code.value, "evidence": ruled_out_words(diagnosis, i)} for i in diagnosis.ruled_out],
        "not_checked": [{"code": i.code.value, "needs": need_words(diagnosis, i)} for i in diagnosis.not_checked],
    }


@encode.register
def _target_diagnoses(found: TargetDiagnoses) -> JsonObject:
    """As one post-mortem. What cannot be added up, such as availability, is the worst target's."""
    parts = list(map(_diagnosis, found.each))
    incidents, findings = list[JsonObject](), list[JsonObject]()
    for part in parts:
        for item in (*part["incidents"], *part["findings"]):
            if item["incident"]:  # its number goes on from the earlier targets' incidents
                item["incident"] += len(incidents)
        incidents += part["incidents"]
        findings += part["findings"]
    unchecked = {item["code"]: item for part in parts for item in part["not_checked"]}
    cleared = set.intersection(*({item["code"] for item in part["ruled_out"]} for part in parts))
    counts = ("failed_requests", "slow_requests", "visitors", "visitors_affected")
    known = {name: [part["impact"][name] for part in parts if part["impact"][name] is not None] for name in counts}
    return parts[0] | {
        "summary": encode(found.report),
        "runs": [run for part in parts for run in part["runs"]],
        "impact": parts[0]["impact"] | {name: sum(values) if values else None for name, values in known.items()},
        "doubts": list(dict.fromkeys(doubt for part in parts for doubt in part["doubts"])),
        "quiet": all(part["quiet"] for part in parts),
        "incidents": incidents,
        "findings": findings,
        "ruled_out": [item for item in parts[0]["ruled_out"] if item["code"] in cleared],
        "not_checked": list(unchecked.values()),
        "targets": [{"target": one.target, **attributes(one, "impact", "doubts")} for one in found.each],
    }


def _incident(diagnosis: Diagnosis, incident: Incident, number: int) -> JsonObject:
    return {
        "incident": number,
        "start": iso(incident.start_s),
        "end": iso(incident.end_s),
        "target": diagnosis.target,
        "model": incident.service.model or None,
        "cause": incident.cause.code.value,
        **attributes(incident, "harm", "subject", "confidence", "requests_affected"),
        "causes": [
            {"cause": one.finding.code.value, "subject": one.subject, "share": round(one.share, 3)}
            for one in incident.causes
        ],
        "summary": incident_sentence(diagnosis, incident),
    }


def _finding(diagnosis: Diagnosis, finding: Finding, incident: int | None) -> JsonObject:
    return {
        "code": finding.code.value,
        "incident": incident,
        "start": iso(finding.start_s),
        "end": iso(finding.end_s),
        "duration_s": round(finding.duration_s, 3),
        **attributes(finding, "subject", "query"),
        **attributes(wording(diagnosis, finding), "title", "observed", "inferred"),
        "remedy": remedy_of(diagnosis, finding),
        "evidence": encode(finding.facts),
    }


# Explanations


@encode.register
def _explanation(found: Explanation) -> JsonObject:
    return {
        "run": encode(found.run),
        "session_id": found.session_id,
        "summary": explanation_summary(found),
        "fitted_on": found.fitted_on,
        **{f"{pause.value}_ms": found.paused_ms(pause) for pause in Pause},
        "requests": [
            {"sent_at": iso(turn.start_s), **fields(turn, without=["start_s", "before_first_token_ms"])}
            for turn in found.turns
        ],
    }
