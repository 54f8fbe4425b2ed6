"""What `watch` and the hosts' journals would have seen of a virtual day."""

from random import Random

import numpy as np
from virtual_days import FREEZES, T0

from telemetry.records import Event, EventCode, Sample

MOST_READINGS = 2000  # of each replica. A longer day is read less often, as Prometheus would


def readings(day, jobs):
    step_s = max(1, round(day.length_s / MOST_READINGS))
    times_s = np.arange(0, max(job.end_s for job in jobs), step_s)
    for replica in range(len(day.speeds)):
        own = [job for job in jobs if job.replica == replica and job.began_s is not None]
        running = _open_at(_gauged_s(times_s, day, replica), [(job.began_s, job.end_s) for job in own])
        tokens = _tokens_by(times_s, day, replica, [job for job in own if job.first_s is not None])
        prompts = _open_at(times_s, [(job.first_s, np.inf) for job in own if job.first_s is not None]) * day.prompt
        # A prompt fills the cache while it is computed, so the cache moves whenever the engine does.
        kv_shares = np.minimum(0.8, 0.02 * running) + 1e-4 * (_worked_s(times_s, day, replica) % 97) * (running > 0)
        columns = (times_s, running, tokens, prompts, kv_shares, *_drafts(times_s, day, tokens))
        for at_s, held, total, prompt, kv_share, drafted, accepted in zip(*columns, strict=True):
            yield Sample(
                T0 + day.start_s + float(at_s), day.address(replica), healthy=True, running=float(held), waiting=0,
                output_tokens_total=float(total), prompt_tokens_total=float(prompt), kv_used_share=float(kv_share),
                interval_s=step_s, draft_tokens_total=drafted, accepted_tokens_total=accepted,
            )  # fmt: skip


def _drafts(times_s, day, tokens):
    """Each step drafts 8 tokens, and gains one more than it accepts."""
    if not (day.fault and day.fault.does("lost drafts")):
        return [None] * len(times_s), [None] * len(times_s)
    gains = np.where([day.fault.is_on(at_s) for at_s in times_s], 1, day.fault.strength)
    steps = np.diff(tokens, prepend=0) / gains
    return np.floor(np.cumsum(8 * steps)).tolist(), np.floor(np.cumsum(steps * (gains - 1))).tolist()


def _open_at(times_s, spans_s):
    starts_s, ends_s = np.sort(np.reshape(spans_s, (-1, 2)), axis=0).T
    return np.searchsorted(starts_s, times_s, "right") - np.searchsorted(ends_s, times_s, "right")


def _worked_s(times_s, day, replica):
    """A clock that stands still while the replica is frozen."""
    return times_s - sum(np.clip(times_s, *spell) - spell[0] for spell in _freezes(day, replica))


def _gauged_s(times_s, day, replica):
    """A frozen engine's gauges keep the values that they had."""
    for start_s, end_s in _freezes(day, replica):
        times_s = np.where((times_s > start_s) & (times_s < end_s), start_s, times_s)
    return times_s


def _freezes(day, replica):
    fault = day.fault
    return fault.spells if fault and fault.name in FREEZES and fault.replica in (None, replica) else ()


def _tokens_by(times_s, day, replica, jobs):
    """Each reply's tokens come evenly over the time that the replica worked on it."""
    from_s, to_s = (
        _worked_s(np.array([getattr(job, edge) for job in jobs]), day, replica) for edge in ("first_s", "end_s")
    )
    rates = np.array([job.output for job in jobs]) / np.maximum(to_s - from_s, 1e-3)
    moments_s = np.concatenate(([0], from_s, to_s))
    order = np.argsort(moments_s, kind="stable")
    per_s = np.cumsum(np.concatenate(([0], rates, -rates))[order])
    totals = np.concatenate(([0], np.cumsum(np.maximum(per_s[:-1], 0) * np.diff(moments_s[order]))))
    return np.floor(np.interp(_worked_s(times_s, day, replica), moments_s[order], totals))


def harmless_events(day):
    random = Random(f"events {day.seed}")
    for code, text, subject in (
        (EventCode.NOTE, "looked at the dashboard", None),
        (EventCode.UNIT_STARTED, "Started Rotate log files.", "logrotate.service"),
    ):
        yield Event(T0 + random.uniform(0, day.length_s), "systemd host", code, text, subject)


def events_of_the_fault(day):
    fault = day.fault
    start_s, end_s, server = T0 + fault.start_s, T0 + fault.end_s, day.address(0)
    if fault.name == "failed start":
        yield Event(start_s - 0.5, "vLLM", EventCode.SERVER_STOPPING, "Shutting down", server)
        yield Event(start_s + 1, "vLLM", EventCode.SERVER_STARTING, "non-default args", server)
        yield Event(start_s + 3, "vLLM", EventCode.SERVER_DIED, "ValueError: no such quantization", server)
        yield Event(end_s - 4, "vLLM", EventCode.SERVER_STARTING, "non-default args", server)
        yield Event(end_s, "vLLM", EventCode.SERVER_READY, "Application startup complete", server)
    elif fault.name == "fewer slots":
        for replica in map(day.address, range(len(day.speeds))):
            yield Event(start_s, "scraper", EventCode.CONFIG_CHANGED, f"slots from {day.slots} to fewer", replica)
            yield Event(end_s, "scraper", EventCode.CONFIG_CHANGED, f"slots from fewer to {day.slots}", replica)
    elif fault.name == "slower, beside a crash loop":
        for at_s in (T0 + np.arange(1, day.length_s, max(20, day.length_s / 40))).tolist():
            yield Event(at_s, "systemd host", EventCode.UNIT_EXITED, "Main process exited", "backup.service")
            yield Event(at_s + 5, "systemd host", EventCode.UNIT_STARTED, "Started backup", "backup.service")
