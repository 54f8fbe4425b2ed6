"""Loading a user's own locustfile in a worker, from the source that came with the plan."""

import functools
import sys
import traceback
import types
from typing import NoReturn

from locust import User
from locust.argument_parser import get_parser
from locust.env import Environment

from loadgen.plan import Plan
from loadgen.swarm.users import RecordedUser
from telemetry.errors import BadInput
from telemetry.records import ServerProtocol


@functools.cache  # the web UI starts many runs, and the file's listeners must be added once
def _module(environment: Environment, source: str, name: str, arguments: tuple[str, ...]) -> types.ModuleType:
    module = sys.modules["locustfile"] = types.ModuleType("locustfile")
    module.__file__ = name
    sys.path.append(name.rpartition("/")[0] or ".")  # for its neighbours, where this machine has them
    try:
        exec(compile(source, name, "exec"), vars(module))
    except Exception as error:
        raise BadInput(explain(error, name)) from None
    _parse_options(environment, name, arguments)
    environment.events.init.fire(environment=environment, runner=environment.runner, web_ui=None)
    return module


def _parse_options(environment: Environment, name: str, arguments: tuple[str, ...]) -> None:
    """The file has had its chance to add options to Locust's parser, so that is built again."""

    def refuse(message: str) -> NoReturn:
        raise BadInput(f"{name}: {message}. Give each of its options as --locust-option NAME=VALUE.")

    parser = get_parser([])
    parser.error = refuse  # type: ignore[method-assign]
    environment.parsed_options = parser.parse_args(list(arguments))


def locustfile_classes(environment: Environment, plan: Plan) -> list[type[RecordedUser]]:
    name, protocol = plan.locustfile_name, plan.target.protocol
    values = vars(_module(environment, plan.locustfile, name, tuple(plan.locustfile_arguments))).values()
    found = [value for value in values if isinstance(value, type) and issubclass(value, User) and not value.abstract]
    classes = [cls for cls in found if issubclass(cls, RecordedUser) and cls.protocol == protocol and cls.tasks]
    if not classes:
        base = "FpgaUser" if protocol == ServerProtocol.FPGA else "OpenAIUser"
        raise BadInput(f"{name} has no user for this target. Subclass tidegauge.{base} and give it a @task.")
    if not any(cls.weight or cls.fixed_count for cls in classes):
        raise BadInput(f"{name}: every user has a weight of 0, so none would run. Give one a weight or a fixed_count.")
    return classes


def explain(error: BaseException, locustfile: str) -> str:
    """The error in one line, placed at its innermost frame in the locustfile, or else where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if frame.filename == locustfile), frames[-1])
    return f"{frame.filename}, line {frame.lineno}: {type(error).__name__}: {error}"
