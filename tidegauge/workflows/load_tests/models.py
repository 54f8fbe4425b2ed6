"""Which model each replayed request asks for: its own, unless the user or the server says otherwise."""

from loadgen.target import OtherModel
from reports.render.console import warn
from reports.words import listed
from telemetry.errors import BadInput, suggestion
from tidegauge.workflows.load_tests.planning import Planned

_MOST_NAMED = 5


def choose_models(planned: Planned) -> None:
    """Runs before the start-up check, so that the check asks the server about each model."""
    target, recorded, given = planned.plan.target, planned.recorded_models, _model_map(planned)
    for model, generates in recorded.items():
        target.replayed_as[model] = given.get(model) or (planned.load.model if generates else None) or model
    target.other_models |= {model: OtherModel() for model in target.replayed_as.values() if model != target.model}


def settle_models(planned: Planned) -> None:
    """Runs after the start-up check. A recorded model that the server does not list gives way to the server's own."""
    target, given = planned.plan.target, _model_map(planned)
    free = [model for model, generates in planned.recorded_models.items() if generates and model not in given]
    for model in free:
        if target.model and target.about(target.replayed_as[model]).is_unlisted:
            target.other_models.pop(model, None)
            target.replayed_as[model] = target.model
    moved = [model for model in free if target.replayed_as[model] != model]
    if moved and (len(free) > 1 or not planned.load.model):
        names = listed([f"'{model}'" for model in moved[:_MOST_NAMED]] + (["others"] if moved[_MOST_NAMED:] else []))
        planned.notes.append(f"The requests for {names} went to '{target.model}'. See --model-map.")
        if len(free) > 1:
            warn(planned.notes[-1])


def _model_map(planned: Planned) -> dict[str, str]:
    found = {}
    for pair in planned.load.model_map:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not (old and new):
            raise BadInput(f"--model-map '{pair}': write it as OLD=NEW.")
        if old not in planned.recorded_models:
            raise BadInput(
                f"--model-map: no replayed request was for '{old}'. {suggestion(old, planned.recorded_models)}"
            )
        found[old] = new
    return found
