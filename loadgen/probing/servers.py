"""The servers that questions are put to."""

import msgspec

from loadgen.preflight import check_target
from loadgen.target import Target
from loadgen.traffic.calibration import Calibration


def replica_target(target: Target, url: str, key_variable: str | None) -> Target:
    """A replica is spoken to as the target is, but with its own key. A gateway's key and headers are not for it."""
    return msgspec.structs.replace(
        target,
        url=url.rstrip("/").removesuffix("/metrics"),
        api_name=target.api.name,
        api_key_variable=key_variable,
        is_replica=True,
        headers={},
        calibration=Calibration(),
    )


async def check_replica(target: Target) -> None:
    """A gateway may have another name for the model than its replicas do. The replica's own name is then used."""
    await check_target(target)
    if target.is_unlisted and target.is_replica:
        target.model = None
        await check_target(target)
