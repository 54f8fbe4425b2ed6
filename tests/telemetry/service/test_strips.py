from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.service.strips import strips
from telemetry.service.timeline import timeline_of


def test_each_model_has_its_own_states_end_to_end(db):
    def row(at_s, model):
        if model == "big" and 100 <= at_s < 160:
            return request(at_s, 1, "http_error", http_status=503, model=model)
        return request(at_s, 1000, model=model)

    run = plant(db, requests=[row(n, model) for n in (*range(200), *range(280, 300)) for model in ("big", "small")])
    timeline = timeline_of(db, Scope.of(run))

    def states(model):
        return {
            strip.lane.model: [(one.state, round(one.end_s - T0)) for one in strip.stretches]
            for strip in strips(timeline, [], T0, T0 + 320, model)
        }

    later = [("serving", 200), ("idle", 280), ("serving", 300), ("unknown", 320)]
    assert states(None) == {"big": [("serving", 100), ("down", 160), *later], "small": later}
    assert list(states("small")) == ["small"]
