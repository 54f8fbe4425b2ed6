"""Why a harm happened. Each cause is asked in turn, and the first that explains the case is its cause.

The order is that of how directly each is seen. An event that came first is on record. A change in the work offered is
measured, and would explain any delay that follows it. Only then is the server itself blamed.
"""

from reports.analysis.diagnosis.causes import (
    cache_loss,
    events,
    failures,
    gpu,
    heavier_requests,
    noisy_client,
    slowdown,
    traffic_surge,
    unexplained,
)

CAUSES = (
    failures.BAD_REPLIES,
    events.ROTATION,
    events.RESTART_LOOP,
    events.RESTART,
    events.BYPASS,
    cache_loss.CAUSE,
    noisy_client.CAUSE,
    traffic_surge.CAUSE,
    heavier_requests.CAUSE,
    failures.OUTAGE,
    failures.STALL,
    events.MISSING_REPLICA,
    failures.ERRORS,
    gpu.THROTTLED,
    gpu.CONTENTION,
    slowdown.CAUSE,
    unexplained.SATURATION,
)
