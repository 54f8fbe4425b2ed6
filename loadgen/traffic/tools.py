"""An agent's tools and tasks, as a scenario gives them."""

from typing import Any

import msgspec

from loadgen.traffic.lengths import Distribution, Varying
from telemetry.files.config import Strict


class Tool(Strict):
    name: str
    description: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object"})
    time_s: Varying = msgspec.field(default_factory=lambda: Distribution(median=0.3, p95=1.5, max=10))
    result_tokens: Varying = msgspec.field(default_factory=lambda: Distribution(median=80, p95=400, max=2000))

    def offer(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class AgentTask(Strict):
    prompt: str
    expect: str | None = None  # the tool that a good model calls first


def schema_problem(schema: dict[str, Any]) -> str | None:
    import jsonschema  # slow to import, and only agents need it

    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        return error.message
    return None


def _tool(name: str, description: str, **arguments: str) -> Tool:
    properties = {argument: {"type": kind} for argument, kind in arguments.items()}
    schema = {"type": "object", "properties": properties, "required": list(arguments), "additionalProperties": False}
    return Tool(name=name, description=description, parameters=schema)


EMAIL_TOOLS = [
    _tool("search_mail", "Search the mailbox for messages.", query="string"),
    _tool("read_message", "Read one message in full.", message_id="integer"),
    _tool("send_reply", "Send a reply to a message.", message_id="integer", body="string"),
    _tool("schedule_meeting", "Schedule a meeting in the calendar.", title="string", minutes="integer"),
]
EMAIL_TASKS = [
    AgentTask(prompt="Search my mail for the invoice from the harbour office.", expect="search_mail"),
    AgentTask(prompt="Read message 4127 in full and sum it up.", expect="read_message"),
    AgentTask(prompt="Send a reply to 3310 saying that Thursday suits us.", expect="send_reply"),
    AgentTask(prompt="Schedule a 30 minute meeting called budget review.", expect="schedule_meeting"),
    AgentTask(prompt="Deal with whatever is most urgent above."),
]
SHORT_TOOLS = [
    _tool("get_weather", "Get the weather in a city.", city="string"),
    _tool("convert_money", "Convert money to another currency.", amount="number", source="string", target="string"),
    _tool("set_timer", "Set a timer.", minutes="integer"),
]
SHORT_TASKS = [
    AgentTask(prompt="What is the weather in Bergen today?", expect="get_weather"),
    AgentTask(prompt="Convert 240 euros to yen.", expect="convert_money"),
    AgentTask(prompt="Set a timer for 12 minutes.", expect="set_timer"),
]
