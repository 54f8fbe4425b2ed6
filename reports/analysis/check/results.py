"""What a check found. The store keeps it, since its verdict may rest on another run."""

from enum import StrEnum, auto

import msgspec
from msgspec import Struct

from telemetry.records import Flaw, Probe, ResultKind, Run, Skill
from telemetry.results import Fingerprint, Verdict
from telemetry.store.db import Db
from telemetry.store.kept import results_of


class Score(Struct, kw_only=True):
    """The judged answers to like questions, under like conditions."""

    skill: Skill
    question: str
    replica: str | None
    is_loaded: bool
    is_warm: bool
    is_twin: bool
    asked: int
    right: int


class Suspect(StrEnum):
    """The answers that a contrast suspects of being worse. Each comment names those that they are compared with."""

    LOADED = auto()  # to those asked alone
    WARM = auto()  # to the cold
    COLD = auto()  # to the warm
    REPLICA = auto()  # to the other replicas'
    TODAY = auto()  # to the earlier run's


class Contrast(Struct, kw_only=True):
    suspect: Suspect
    replica: str | None
    questions: str | None  # None: all of ours together
    asked: int
    right: int
    usual_share: float
    chance: float  # of so few being right, if nothing were wrong
    least_chance: float  # the same, had every wrong answer been on this side
    rules_out: float  # a larger drop in the share that is right, with 95% confidence
    verdict: Verdict = Verdict.PASS


class Fault(StrEnum):
    """What fails a check without any comparison."""

    FOREIGN_TEXT = auto()
    NONSENSE = auto()
    MOSTLY_BROKEN = auto()


class CheckDoubt(StrEnum):
    """What keeps a check from passing."""

    INTERRUPTED = auto()
    TOO_FEW_ANSWERS = auto()
    TOO_FEW_RIGHT = auto()
    REQUESTS_FAILED = auto()
    STRAY_NONSENSE = auto()
    OTHER_WORK = auto()
    NOT_UNDER_LOAD = auto()
    DEPTH_UNMEASURED = auto()
    FACTS_MISSED = auto()
    REPLICA_UNMEASURED = auto()
    CASES_LEFT = auto()
    UNPROVEN_DROP = auto()
    NOTHING_IN_COMMON = auto()


class Changed(Struct, kw_only=True):
    """Since the earlier run, or from one replica to another. It is not known to be worse."""

    what: str  # `prompt_tokens`, `first_token`, `model`, or one of the server's facts
    replica: str | None = None
    other_replica: str | None = None  # if it is held to that, and not to the earlier run
    before: str | None = None
    now: str | None = None
    moved_share: float | None = None  # of the first token's probability


class Check(Struct, kw_only=True):
    run: Run
    verdict: Verdict
    against: str | None  # the earlier run's id
    faults: list[Fault]
    doubts: list[CheckDoubt]
    contrasts: list[Contrast]
    changes: list[Changed]
    replies: int
    failed_requests: int
    first_error: str | None
    flaws: dict[Flaw, int]
    nonsense_rules_out: float | None  # a larger share of garbled, looping or foreign replies, with 95% confidence
    depths: list[int]
    tools_refusal: str | None
    scores: list[Score]
    fingerprints: list[Fingerprint]
    wrong_replies: list[Probe]  # a few, the most telling first


def group_of(score: Score) -> str:
    """The row in which a score is shown and tested. The user's own cases all share one."""
    return Skill.CASE if score.skill is Skill.CASE else score.question


def stored_check(db: Db, run: Run) -> Check | None:
    """None for one that crashed."""
    kept = results_of(db, run.run_id, ResultKind.CHECK, Check)
    return msgspec.structs.replace(kept[-1], run=run) if kept else None
