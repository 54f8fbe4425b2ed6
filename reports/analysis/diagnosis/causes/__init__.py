"""What may change with a slow span, and how each is put back to its usual. A replay then gives each its share."""

from reports.analysis.diagnosis.causes import (
    cache_loss,
    heavier_requests,
    lost_capacity,
    network_delay,
    noisy_client,
    slowdown,
    traffic_surge,
)

# The client is asked first only so that the others can leave its requests out.
CAUSES = (
    noisy_client.CAUSE,
    cache_loss.CAUSE,
    heavier_requests.PROMPTS,
    heavier_requests.REPLIES,
    lost_capacity.CAUSE,
    network_delay.CAUSE,
    slowdown.CAUSE,
    traffic_surge.CAUSE,
)
# The causes that are a change in what clients sent, and not in the servers.
WORKLOAD_CODES = {cause.code for cause in CAUSES if not cause.is_the_servers} - {lost_capacity.CAUSE.code}
