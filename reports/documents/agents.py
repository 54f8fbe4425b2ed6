"""A report's section on agents and their tool calls."""

from collections.abc import Iterator

from reports.blocks import Block, Heading, Table, Text
from reports.documents.phrases import middle_and_tail
from reports.words import count, number, percent
from telemetry.metrics import EXPECTED_TOOL, VALID_TOOL_CALLS
from telemetry.results import Agents


def agent_blocks(agents: Agents) -> Iterator[Block]:
    yield Heading("Agents")
    if not agents.tool_calls:
        yield Text("The model made no tool call, so each task was one request. Is the server's tool parser on?", "warn")
    yield Table(None, [*_task_rows(agents), *_call_rows(agents)])
    if agents.invalid_calls:
        rows = [[number(invalid.calls), invalid.tool, invalid.problem] for invalid in agents.invalid_calls]
        yield Table(["invalid calls", "tool", "why"], rows)


def _task_rows(agents: Agents) -> Iterator[list[str]]:
    """Recorded traffic has no tasks, and so none of these rows."""
    if agents.tasks:
        yield ["Tasks", f"{number(agents.completed_tasks)} of {number(agents.tasks)} completed"]
    if agents.completed_tasks:
        spent = agents.time_share
        yield ["Whole task", middle_and_tail(agents.task_ms)]
        yield [
            "Time spent on",
            f"model {percent(spent.model)}, tool {percent(spent.tool)}, human {percent(spent.human)}",
        ]
    if agents.scored_tasks:
        yield [EXPECTED_TOOL.label, f"{percent(agents.expected_tool_share)} of {count(agents.scored_tasks, 'task')}"]


def _call_rows(agents: Agents) -> Iterator[list[str]]:
    if judged := agents.tool_calls - agents.calls_cut_by_limit - agents.calls_with_unusable_schema:
        yield [VALID_TOOL_CALLS.label, f"{percent(agents.valid_share)} of {number(judged)}"]
        yield ["Visible to dispatchable", middle_and_tail(agents.dispatch_lead_ms)]
    if agents.calls_cut_by_limit:
        yield ["Cut by the token limit", f"{count(agents.calls_cut_by_limit, 'more call')}, not held against the model"]
    if agents.calls_with_unusable_schema:
        yield ["Not judged", f"{count(agents.calls_with_unusable_schema, 'call')}, whose tool's schema is malformed"]
