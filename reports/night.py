"""A night's results: as a document, as JUnit XML, and in the index of all nights."""

from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from reports import charts
from reports.compare import LABELS, change_words, value_words
from reports.comparison import SHARES
from reports.document import TONES, Block, Bullets, Chart, Document, Heading, Link, Table, Text
from reports.summary import slo_sentence
from reports.words import count, listed, moment, printable
from telemetry.store.db import Row

_TREND_UNITS = {"latency_ms.p95": "ms", "output_tokens_per_s": "tokens/s", "error_share": "%"}


def what_changed(night: Row) -> list[str]:
    """Worst first."""
    order = {"fail": 0, "unknown": 1, "pass": 2}
    jobs = sorted(night["results"], key=lambda job: order[job["verdict"]])
    return [f"{job['name']}: {line}" for job in jobs for line in _news(job)]


def _news(job: Row) -> Iterator[str]:
    if job["problem"]:
        yield job["problem"]
    yield from (slo_sentence(slo) for slo in job["slos"] if slo["verdict"] != "pass")
    for change in (change for change in job["changes"] if change["verdict"] != "same"):
        metric, how = change["metric"], {"creeping": "has crept"}.get(change["verdict"], f"is {change['verdict']}")
        now, before = (value_words(metric, change[key]) for key in ("value", "baseline"))
        yield f"{LABELS[metric]} {how}: {now} against {before} ({change_words(metric, change['change'])})"
    if job["incidents"]:
        yield f"{count(len(job['incidents']), 'incident')} ({listed(job['incidents'])}); see {job['postmortem']}"


def night_headline(night: Row) -> str:
    verdicts = [job["verdict"] for job in night["results"]]
    words = {"fail": "failed", "unknown": "could not be measured", "pass": "passed"}
    return (
        f"{night['verdict'].upper()}: "
        f"{listed([f'{verdicts.count(v)} {w}' for v, w in words.items() if v in verdicts])}."
    )


def night_document(night: Row) -> Document:
    compared = any(job["changes"] for job in night["results"])
    quiet = (
        "Nothing changed beyond the usual night-to-night noise."
        if compared
        else "There is no baseline to compare with."
    )
    blocks: list[Block] = [Text(night_headline(night), TONES[night["verdict"]]), Heading("What changed")]
    blocks.append(Bullets(what_changed(night) or [quiet]))
    for job in night["results"]:
        blocks += [
            Heading(f"{job['name']}{' (simulated)' * bool(job['simulated'])}: {job['verdict']}"),
            Text(job["about"]),
        ]
        blocks += [Text(slo_sentence(slo), TONES[slo["verdict"]]) for slo in job["slos"]]
        changes = {change["metric"]: change for change in job["changes"]}
        rows = [[LABELS[m], value_words(m, value), *_against(changes.get(m))] for m, value in job["values"].items()]
        blocks += [Table(["", "tonight", "baseline", "change", "noise limit", "verdict"], rows)] if rows else []
        blocks += [Text(job["baseline_note"])] if job["baseline_note"] else []
        blocks += [Link("Post-mortem", job["postmortem"])] if job["postmortem"] else []
        blocks += trend_charts(job["trend"])
    return Document("Nightly report", f"{moment(night['started'])} | {night['config']}", blocks)


def _against(change: Row | None) -> list[str]:
    if change is None:
        return [""] * 4
    metric = change["metric"]
    limit = change_words(metric, change["limit"]).replace("+", "\u00b1")
    return [value_words(metric, change["baseline"]), change_words(metric, change["change"]), limit, change["verdict"]]


def trend_charts(nights: Sequence[Row]) -> Iterator[Chart]:
    form = "%d %b" if nights[-1]["ts"] - nights[0]["ts"] > 4 * 86_400 else "%d %b %H:%M"
    x: Row = {"type": "temporal", "title": "night (UTC)", "scale": {"type": "utc"}}
    x["axis"] = {"values": [night["ts"] * 1000 for night in nights], "format": form, "labelOverlap": "greedy"}
    x["axis"]["labelSeparation"] = 12
    units = {"ceiling": charts.LOAD_UNITS.get(nights[-1]["unit"], ""), **_TREND_UNITS}
    for metric, unit in units.items():
        scale = 100 if metric in SHARES else 1
        points = [(n["ts"] * 1000, scale * n["values"][metric]) for n in nights if metric in n["values"]]
        if len(points) > 1 and any(value for _, value in points):
            yield charts.point_chart(f"{LABELS[metric]}, night by night", unit, x, {"": points})


def index_document(nights: dict[str, Row]) -> Document:
    """From each night's folder name and results."""
    rows: list[list[str | Link]] = [
        [Link(name, f"{name}/nightly.html"), night["verdict"], "; ".join(what_changed(night))[:300]]
        for name, night in sorted(nights.items(), key=lambda item: item[1]["started"], reverse=True)
    ]
    return Document("All nights", "", [Table(["night", "verdict", "what changed"], rows)])


def to_junit(night: Row) -> str:
    verdicts = [job["verdict"] for job in night["results"]]
    counts = {"tests": len(verdicts), "failures": verdicts.count("fail"), "errors": verdicts.count("unknown")}
    suite = ElementTree.Element("testsuite", {key: str(n) for key, n in counts.items()}, name="tidegauge nightly")
    for job in night["results"]:
        case = ElementTree.SubElement(suite, "testcase", classname=job["kind"], name=printable(job["name"]))
        if job["verdict"] != "pass":
            ElementTree.SubElement(
                case, "failure" if job["verdict"] == "fail" else "error", message=printable("; ".join(_news(job)))
            )
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True)
