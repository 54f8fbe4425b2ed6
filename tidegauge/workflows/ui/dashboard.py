"""The dashboard, with the predictions that its what-if page asks for.

`tidegauge ui` runs this as a child, with STORE HOST PORT. It then prints its port, or why it has none.
"""

import sys
from pathlib import Path

from dashboards.site.app import serve_dashboard
from dashboards.site.what_if import MOST_REQUESTS, SCENARIO_DURATION, Question
from reports.analysis.prediction.choice import Predictions
from telemetry.errors import TidegaugeError
from tidegauge.load import Load
from tidegauge.workflows.predicting.predict import predict


def answer_what_if(question: Question, store: Path) -> Predictions:
    load = Load(question.scenario, "", slo=question.slo, model=question.model, speed=question.speed)
    load.from_run = question.from_run
    if question.trace_span_s:
        load.trace_from, load.trace_to = question.trace_span_s
    if question.users:
        load.users, load.duration, load.requests = question.users, SCENARIO_DURATION, MOST_REQUESTS
    return predict(load, store, [question.fit], changes=question.changes, is_stored=False)


if __name__ == "__main__":
    store, host, port = sys.argv[1:]
    try:
        serve_dashboard(Path(store), host, int(port), answer_what_if, lambda own: print(own, flush=True), as_child=True)
    except TidegaugeError as error:
        print(str(error).replace("--port", "--dashboard-port"))
