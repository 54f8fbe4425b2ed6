import math

from loadgen.traffic.arrivals import Stage, level_at
from loadgen.traffic.modelled import workload
from tidegauge import Load
from tidegauge.workflows.load_tests.planning import plan_load


def test_users_come_and_go_as_the_stages_say():
    plan = plan_load(Load("synthetic", "http://127.0.0.1:1", users=1, duration=40)).plan
    plan.stages = [Stage(0, 6, 12), Stage(6, 6, 8), Stage(2, 2, 10), Stage(2, 0, 10)]
    shifts_s = workload(plan, iter(()), 0).shifts_s
    for at_s in (step + 0.25 for step in range(40)):
        assert sum(from_s <= at_s < until_s for from_s, until_s in shifts_s) == round(level_at(plan.stages, at_s))
    assert math.inf not in (until_s for _, until_s in shifts_s)
