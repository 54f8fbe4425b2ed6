"""Why the generator was the limit, in the words that reports, nights and the live views share."""

from telemetry.generator_health import BUSY_CPU_SHARE, LATE_MS, GeneratorHealth, GeneratorLimit


def generator_reasons(health: GeneratorHealth | None) -> list[str]:
    return [_reason(limit, health) for limit in health.limits()] if health else []


def _reason(limit: GeneratorLimit, health: GeneratorHealth) -> str:
    match limit:
        case GeneratorLimit.READ_LATE:
            return f"{health.doubtful_timings:,} of {health.requests:,} first tokens were read too late to time"
        case GeneratorLimit.HELD_UP_SERVER:
            return (
                f"{health.doubtful_ends:,} of {health.requests:,} replies may have ended late, since the server holds "
                "bytes until we read (Nagle's algorithm), which took a while to show (a --warmup leaves that out)"
            )
        case GeneratorLimit.SENT_LATE:
            return f"{health.late_sends:,} of {health.requests:,} requests were sent over {LATE_MS:g} ms late"
        case GeneratorLimit.CPU:
            return (
                f"a worker used over {BUSY_CPU_SHARE:.0%} of a core {health.busy_ticks / health.ticks:.0%} of the time"
            )
        case GeneratorLimit.FILES_OR_PORTS:
            return f"{health.own_failures:,} requests found no free file or port (raise 'ulimit -n', or add workers)"
