"""What a run scrapes beside its own work."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadgen.target import parse_url, shown_url
from telemetry.records import LOCAL_GPUS


@dataclass(frozen=True)
class Watched:
    replicas: Sequence[str] = ()
    nodes: Sequence[str] = ()
    gpus: Sequence[str] = ()

    @property
    def urls(self) -> list[str]:
        return [*self.replicas, *self.nodes, *(url for url in self.gpus if url != LOCAL_GPUS)]

    def __bool__(self) -> bool:
        return bool(self.replicas or self.nodes or self.gpus)

    def check(self) -> None:
        """Before the run begins, so that it does not end without the readings that it was for."""
        for flag, urls in (("--replica", self.replicas), ("--node", self.nodes), ("--gpu", self.gpus)):
            for url in urls:
                if (flag, url) != ("--gpu", LOCAL_GPUS):
                    parse_url(url, flag)
        if LOCAL_GPUS in self.gpus:
            from telemetry.scrape.local_gpu import LocalGpus  # NVML's bindings are slow to import

            LocalGpus()

    def as_settings(self) -> dict[str, list[str]]:
        gpus = {"gpu": [url if url == LOCAL_GPUS else shown_url(url) for url in self.gpus]} if self.gpus else {}
        return {"replica": list(map(shown_url, self.replicas)), "node": list(map(shown_url, self.nodes))} | gpus
