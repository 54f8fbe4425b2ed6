"""Running a simulator, in this process or in a child."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from loadgen.children import announcing_child, raise_file_limit
from loadgen.sim.addresses import Addresses
from loadgen.sim.fpga import FpgaOptions, FpgaSim
from loadgen.sim.gb10 import Gb10Options, Gb10Sim
from telemetry.errors import CannotMeasure
from telemetry.serving import until_stopped


def serve(options: FpgaOptions | Gb10Options, ready: Callable[[Addresses], None], as_child: bool = False) -> None:
    async def main() -> None:
        sim = FpgaSim(options) if isinstance(options, FpgaOptions) else Gb10Sim(options)
        try:
            for listener in reversed(sim.listeners):  # the front port last, so that it works once it is open
                await listener.open()
            tasks = [asyncio.create_task(sim.run()), asyncio.create_task(until_stopped(with_stdin=as_child))]
            await asyncio.sleep(0)
            ready(sim.addresses())
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()  # raises its error, if it had one
        finally:
            for listener in sim.listeners:
                await listener.close()

    raise_file_limit()
    asyncio.run(main())


@contextlib.contextmanager
def simulator(kind: str, **options: Any) -> Iterator[Addresses]:
    """A simulator on free loopback ports, for as long as the block lasts. Gives its addresses."""
    with announcing_child("loadgen.sim", kind, json.dumps(options, default=str)) as addresses:
        if not addresses:
            raise CannotMeasure(f"The {kind} simulator did not start. Its message is above.")
        yield msgspec.json.decode(addresses, type=Addresses)
