"""Verdicts as JUnit XML, which CI systems show as tests."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from reports.words import printable
from telemetry.results import Verdict


@dataclass
class TestCase:
    group: str
    name: str
    verdict: Verdict
    message: str


def to_junit(name: str, cases: Sequence[TestCase]) -> str:
    """An unknown verdict is an error and never a skip, which would show as green."""
    tally = Counter(case.verdict for case in cases)
    counts = {"tests": tally.total(), "failures": tally[Verdict.FAIL], "errors": tally[Verdict.UNKNOWN]}
    suite = ElementTree.Element("testsuite", {key: str(n) for key, n in counts.items()}, name=printable(name))
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=printable(case.group), name=printable(case.name))
        if case.verdict is not Verdict.PASS:
            tag = "failure" if case.verdict is Verdict.FAIL else "error"
            ElementTree.SubElement(element, tag, message=printable(case.message))
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True)
