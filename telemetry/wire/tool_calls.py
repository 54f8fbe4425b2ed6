"""Whether a reply's tool calls could be dispatched, by the tools that its request offered."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from telemetry.records import CUT_BY_LIMIT, ToolCall
from telemetry.units import to_ms
from telemetry.wire.http_reply import HttpReply

Schemas = Mapping[str, object]  # by each tool's name. None for a tool that takes free text
NOT_JSON, UNUSABLE_SCHEMA = "arguments are not JSON", "the tool's schema cannot be used"
_REMEMBERED_SCHEMAS = 512
_MOST_STEPS = 5000  # of a validator, on one call against a client's schema
_PATTERNS = ("pattern", "patternProperties")


def offered_schemas(tools: object) -> Schemas:
    """From a request's `tools`, in any API's form."""
    offers = [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    inner = ((offer, offer.get("function") or offer.get("custom") or offer) for offer in offers)
    return {
        tool["name"]: None if offer.get("type") == "custom" and "input_schema" not in tool else _schema_of(tool)
        for offer, tool in inner
        if isinstance(tool, dict) and isinstance(tool.get("name"), str)
    }


def _schema_of(tool: dict[str, Any]) -> object:
    return tool.get("parameters") or tool.get("input_schema") or {}


class _StepBudget:
    """A client's schema can be written to keep a validator busy for ever, and the recorder's traffic would wait."""

    def __init__(self) -> None:
        self.left = _MOST_STEPS

    def counted(self, check: Callable[..., object]) -> Callable[..., object]:
        def step(*arguments: object) -> object:
            self.left -= 1
            if self.left < 0:
                raise OverflowError
            return check(*arguments)

        return step


@functools.lru_cache(_REMEMBERED_SCHEMAS)
def _validator(schema: str, is_ours: bool) -> tuple[Any, _StepBudget]:
    import jsonschema  # slow to import, and only tool calls need it
    import referencing

    parsed, steps = json.loads(schema), _StepBudget()
    kind = jsonschema.validators.validator_for(parsed, jsonschema.Draft202012Validator)
    if not is_ours:  # one regular expression can take for ever too
        unchecked = (*_PATTERNS, *(["additionalProperties"] if '"patternProperties"' in schema else []))
        checks: Any = {name: steps.counted(check) for name, check in kind.VALIDATORS.items() if name not in unchecked}
        kind = jsonschema.validators.create({}, checks)
        # Wherever a schema names its dialect, that dialect's own validator would take over.
        parsed = json.loads(schema, object_hook=lambda part: {key: part[key] for key in part if key != "$schema"})
    return kind(parsed, registry=referencing.Registry()), steps  # an empty registry never fetches a $ref


def prepare(schemas: Schemas) -> None:
    """Do the slow part of checking before the clock starts."""
    for schema in schemas.values():
        _validator(json.dumps(schema or {}), True)


def call_problem(schemas: Schemas, name: str, arguments: str, is_ours: bool = True) -> str | None:
    """Why a call could not be dispatched, in words that hold none of the model's text."""
    if name not in schemas:
        return "not an offered tool"
    if schemas[name] is None:
        return None
    try:
        value = msgspec.json.decode(arguments or "{}")  # unlike json, it refuses NaN
    except (ValueError, RecursionError):
        return NOT_JSON
    try:
        validator, steps = _validator(json.dumps(schemas[name]), is_ours)
        steps.left = _MOST_STEPS
        error = next(validator.iter_errors(value), None)
    except Exception:  # a malformed schema fails in any way at all
        return UNUSABLE_SCHEMA
    return None if error is None else f"arguments break the schema's '{error.validator}' rule"


def audited_calls(
    reply: HttpReply, tools: object, unix_offset_s: float, keep_text: bool, is_ours: bool = True
) -> Iterator[ToolCall]:
    """Of a reply that came whole. `unix_offset_s` turns the reply's clock into Unix time."""
    record, schemas, calls = reply.record, offered_schemas(tools), list(reply.calls.values())
    # vLLM's finish reason is `tool_calls` even when the limit was reached.
    is_at_limit = record.finish_reason == "length" or 0 < (record.asked_output_tokens or 0) <= reply.tokens
    for call in calls:
        problem = call_problem(schemas, call.name, call.arguments, is_ours)
        if is_at_limit and call is calls[-1] and problem and (problem == NOT_JSON or not call.arguments):
            problem = CUT_BY_LIMIT
        yield ToolCall(
            request_id=record.request_id,
            ts=round(call.visible_s + unix_offset_s, 6),
            tool=call.name,
            valid=None if problem in (CUT_BY_LIMIT, UNUSABLE_SCHEMA) else problem is None,
            problem=problem,
            lead_ms=None if problem else to_ms(call.complete_s - call.visible_s),
            arguments=call.arguments if keep_text else None,
        )
