"""From a checked plan to the traffic that the model is given."""

import tempfile
from pathlib import Path

import msgspec

from loadgen.scenario import Agent, Chat
from loadgen.traffic.modelled import ANOTHER_CALL_CHANCE, TOOL_CALL_TOKENS, TraceSessions, scenario_sessions, workload
from loadgen.traffic.sessions import Turn
from loadgen.traffic.traces import TraceRow
from perfmodel.forecast import Traffic
from reports.analysis.prediction.fitting import Fitted
from telemetry.errors import BadInput
from telemetry.records import ServerProtocol
from telemetry.wire.apis import api_named
from tidegauge.workflows.load_tests.planning import Planned
from tidegauge.workflows.load_tests.replay import prepare_trace

MOST_REQUESTS = 1_000_000


def traffic_of(planned: Planned, store: Path, fitted: Fitted) -> Traffic:
    plan, model = planned.plan, fitted.model
    if plan.locustfile:
        raise BadInput(
            "A locustfile can be known only by running it. Run it once, then predict 'replay --from-run RUN'."
        )
    if planned.load.scenario == "replay":
        sessions = _trace_sessions(planned, store, fitted)
        return lambda seed: workload(plan, iter(sessions), seed)
    for traffic in plan.scenario.mix:
        if traffic.model not in (None, model) or not api_named(traffic.api or "chat").generates:
            raise BadInput(
                "A fit is of one model that generates text. Leave other models and APIs out of the scenario."
            )
    if plan.target.protocol is ServerProtocol.OPENAI:
        if any(isinstance(traffic, Chat | Agent) for traffic in plan.scenario.mix):
            planned.notes.append(
                "Replies are taken to run to their limit. Replay a recorded run for a model's own lengths."
            )
        if any(isinstance(traffic, Agent) for traffic in plan.scenario.mix):
            planned.notes.append(
                f"An agent is taken to begin with a tool call of {TOOL_CALL_TOKENS} tokens, and to be "
                f"{ANOTHER_CALL_CHANCE:.0%} as likely to make each further one."
            )
    return lambda seed: workload(plan, scenario_sessions(plan, seed, fitted.output_tokens), seed)


def _trace_sessions(planned: Planned, store: Path, fitted: Fitted) -> TraceSessions:
    model = fitted.model
    with tempfile.TemporaryFile() as file:
        prepare_trace(planned, store, file)
        # A recording of one model stands for any. Of several, only the fitted one's requests reach this server.
        models = [name for name, generates in planned.recorded_models.items() if generates]
        if len(models) > 1 and model not in models:
            raise BadInput(f"--from-run has requests for {', '.join(models[:5])}, and the fit is of none of them.")

        def is_served(turn: Turn) -> bool:
            return api_named(turn.api or "chat").generates and (len(models) < 2 or turn.model == model)

        assert planned.plan.trace
        if planned.plan.trace.rows > MOST_REQUESTS:
            raise BadInput(f"The trace has over {MOST_REQUESTS:,} rows, which is the limit. Narrow it with --trace-to.")
        sessions = TraceSessions(planned.plan, is_served, fitted.output_tokens)
        file.seek(0)
        for row in map(msgspec.json.Decoder(TraceRow).decode, file):
            sessions.add(row)
    if not sessions.has_requests:
        raise BadInput("None of that traffic asks a model to generate text, so there is nothing to predict.")
    if sessions.left_out:
        planned.notes.append(f"{sessions.left_out:,} requests for other models, or for embeddings, are left out.")
    return sessions
