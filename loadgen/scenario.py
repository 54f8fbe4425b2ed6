"""Scenarios: the kinds of traffic, the built-in mixes and TOML files."""

import ast
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import field

from loadgen.traffic import tools as toolbox
from loadgen.traffic.arrivals import Stage
from loadgen.traffic.lengths import Amount, Distribution, Varying
from loadgen.traffic.prompt_files import read_prompts
from loadgen.traffic.prose import TextKind
from loadgen.traffic.tools import AgentTask, Tool
from telemetry.errors import BadInput, suggestion
from telemetry.files.config import Strict, read_toml
from telemetry.files.text import read_small
from telemetry.names import NAME_CHARS
from telemetry.records import REFUSED_SOCKET, LoadModel, ServerProtocol
from telemetry.units import parse_duration_s
from telemetry.wire.apis import api_named

Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
_KindName = Annotated[str, msgspec.Meta(pattern=rf"^[{NAME_CHARS}-]{{1,40}}$")]

SYNTHETIC_PROMPT_TOKENS = {ServerProtocol.OPENAI: 200, ServerProtocol.FPGA: 20}  # the FPGA's tokens are characters
SYNTHETIC_OUTPUT_TOKENS = 250
TURN_TOKENS = Distribution(median=40, p95=300, min=4, max=2000)
TYPED_CHARS = Distribution(median=14, p95=35, min=3, max=80)
# An enthusiast at the FPGA's page sends this many requests, spread over this long.
ENTHUSIAST_REQUESTS = 200
ENTHUSIAST_S = 300.0
CANCEL_BETWEEN_SHARES = (0.05, 0.5)  # of the reply's length


def _heavy_tail(median: float, p95: float, most: float) -> Varying:
    """A field whose default is log-normal, from a tenth of its median up to `most`."""
    spread: Varying = field(default_factory=lambda: Distribution(median=median, p95=p95, min=median / 10, max=most))
    return spread


class Traffic(Strict, tag_field="kind", kw_only=True):
    weight: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = 1
    name: _KindName | None = None  # stored as the requests' kind
    prompt_file: str | None = None
    prompts: list[str] = []
    model: Annotated[str, msgspec.Meta(min_length=1, max_length=200)] | None = None
    api: str | None = None
    no_stream: bool = False
    text: TextKind = TextKind.PROSE

    @property
    def stored_kind(self) -> str:
        tag = str(self.__struct_config__.tag)
        return self.name or (tag if self.text is TextKind.PROSE else f"{tag}-{self.text}")

    def kinds(self, protocol: ServerProtocol) -> list[str]:
        """What its requests are stored as, where that is known ahead."""
        if isinstance(self, Chat) and protocol == ServerProtocol.FPGA:
            return ["speculation", "enter", REFUSED_SOCKET]
        return [] if isinstance(self, Replay) else [self.stored_kind]


class Synthetic(Traffic, tag="synthetic"):
    prompt_tokens: Varying | None = None  # by default, SYNTHETIC_PROMPT_TOKENS
    output_tokens: Varying = SYNTHETIC_OUTPUT_TOKENS


class Chat(Traffic, tag="chat"):
    turns: Varying = _heavy_tail(3, 9, 30)
    think_s: Varying = _heavy_tail(4, 15, 60)
    prompt_tokens: Varying | None = None  # of each turn; by default a heavy tail
    # OpenAI servers
    system_tokens: Amount = 300
    output_tokens: Varying = _heavy_tail(150, 600, 1000)
    cancel_share: Probability = 0.05
    # the FPGA page
    key_gap_s: Amount = 0.16
    lurker_share: Probability = 0.4
    lurk_s: Varying = _heavy_tail(15, 90, 600)
    enthusiast_share: Probability = 0.02


class Agent(Traffic, tag="agent"):
    system_tokens: Amount = 100
    prompt_tokens: Varying = 100  # the task's own context, such as a mailbox
    output_tokens: Varying = 250
    max_turns: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 6
    human_share: Probability = 0.05
    human_s: Varying = _heavy_tail(30, 120, 600)
    tools: list[Tool] = field(default_factory=lambda: list(toolbox.SHORT_TOOLS))
    tasks: list[AgentTask] = []


class Replay(Traffic, tag="replay"):
    pass


class StageSpec(Strict):
    duration: str | float
    users: Annotated[int, msgspec.Meta(ge=0)] | None = None
    rate: Amount | None = None
    ramp: bool = False  # move evenly from the last stage's level


class Scenario(Strict):
    mix: list[Synthetic | Chat | Agent | Replay] = []
    stages: list[StageSpec] = []


_EMAIL_AGENT = Agent(
    name="email-agent", system_tokens=1500, prompt_tokens=2500, tools=toolbox.EMAIL_TOOLS, tasks=toolbox.EMAIL_TASKS
)
_SHORT_AGENT = Agent(name="short-agent", tasks=toolbox.SHORT_TASKS)
BUILT_IN = {
    "synthetic": Scenario(mix=[Synthetic()]),
    "chat": Scenario(mix=[Chat()]),
    "agent": Scenario(mix=[msgspec.structs.replace(agent, name="agent") for agent in (_SHORT_AGENT, _EMAIL_AGENT)]),
    "email-agent": Scenario(mix=[_EMAIL_AGENT]),
    "short-agent": Scenario(mix=[_SHORT_AGENT]),
    "replay": Scenario(mix=[Replay()]),
}


def load_scenario(name: str) -> tuple[Scenario, str | None]:
    """The scenario, and the source of its locustfile if it is one."""
    if name in BUILT_IN:
        return BUILT_IN[name], None
    path = Path(name)
    if path.suffix.lower() == ".py":
        source = read_small(path)
        try:
            ast.parse(source)
        except (SyntaxError, ValueError) as error:
            raise BadInput(f"{path} is not valid Python: {error}.") from None
        return Scenario(), source
    if path.suffix.lower() != ".toml":
        raise BadInput(f"There is no scenario '{name}'. {suggestion(name, BUILT_IN)} A .toml or .py file works too.")
    scenario = read_toml(path, Scenario)
    if not scenario.mix:
        raise BadInput(f'{path} has no traffic. Add a [[mix]] table with a kind, such as kind = "chat".')
    for index, traffic in enumerate(scenario.mix):
        _complete(traffic, path, f"{path}, mix[{index}]")
    return scenario, None


def _complete(traffic: Traffic, path: Path, place: str) -> None:
    """Check one entry of a TOML file's mix, read its prompt file, and give an agent its default tasks."""
    if isinstance(traffic, Replay):
        raise BadInput(f"{place}: a replay cannot be mixed. Use 'tidegauge run replay --trace FILE'.")
    if traffic.api:
        api_named(traffic.api, f"{place}.api")
    if traffic.prompt_file:
        traffic.prompts = traffic.prompts + read_prompts(path.parent / traffic.prompt_file)
        if not traffic.prompts:
            raise BadInput(f"{place}: {traffic.prompt_file} is empty. Put one prompt on each line.")
    if not isinstance(traffic, Agent):
        return
    names = [tool.name for tool in traffic.tools]
    traffic.tasks = traffic.tasks + [AgentTask(prompt=prompt) for prompt in traffic.prompts]
    if not traffic.tasks and traffic.tools == toolbox.SHORT_TOOLS:
        traffic.tasks = toolbox.SHORT_TASKS
    if not traffic.tasks or not names:
        raise BadInput(f"{place}: an agent needs tools and tasks. Add [[mix.tools]] and [[mix.tasks]] tables.")
    for tool in traffic.tools:
        if problem := toolbox.schema_problem(tool.parameters):
            raise BadInput(f"{place}: the parameters of '{tool.name}' are not a JSON Schema: {problem}.")
    for task in traffic.tasks:
        if task.expect is not None and task.expect not in names:
            raise BadInput(
                f"{place}: a task expects the unknown tool '{task.expect}'. {suggestion(task.expect, names)}"
            )


def stages_of(scenario: Scenario, source: str) -> tuple[LoadModel, list[Stage]]:
    """The load model (`users` or `rate`) and its stages."""
    model = LoadModel.USERS if scenario.stages[0].users is not None else LoadModel.RATE
    stages, level = [], 0.0
    for index, spec in enumerate(scenario.stages):
        place = f"{source}, stages[{index}]"
        if getattr(spec, model) is None or (spec.users is not None and spec.rate is not None):
            raise BadInput(f"{place}: give every stage users, or every stage a rate.")
        if not (duration_s := parse_duration_s(spec.duration, f"{place}.duration")):
            raise BadInput(f"{place}.duration: must be above zero.")
        start, level = level, getattr(spec, model)
        stages.append(Stage(start if spec.ramp else level, level, duration_s))
    return model, stages
