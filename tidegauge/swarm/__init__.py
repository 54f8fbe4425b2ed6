"""Locust's processes, and the users that a locustfile subclasses. Importing this patches the process for gevent."""

import locust

from loadgen.swarm.users import FpgaUser, OpenAIUser
from tidegauge.swarm.plain import attach

__all__ = ["FpgaUser", "OpenAIUser"]

locust.events.init.add_listener(attach)  # only the `locust` command fires this
