"""Where a simulator listens. It is what `tidegauge sim --json` prints."""

import msgspec


class Addresses(msgspec.Struct, omit_defaults=True):
    target: str
    replicas: list[str] = []
    nodes: list[str] = []
    gpus: list[str] = []
