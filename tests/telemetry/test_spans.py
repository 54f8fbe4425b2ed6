from hypothesis import given, settings
from hypothesis import strategies as st

from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.thresholds import Thresholds
from telemetry.figures.scope import Scope
from telemetry.spans import join_neighbours
from telemetry.store.db import in_memory

DB = in_memory()


@settings(max_examples=40)
@given(st.lists(st.integers(0, 60), max_size=25), st.integers(0, 6))
def test_joining_in_python_and_in_sql_agree(moments, gap_s):
    def merge(first, second):
        return first[0], second[1], first[2] + second[2]

    singles = [(at_s, at_s, 1) for at_s in sorted(moments)]
    joined = join_neighbours(singles, lambda first, second: second[0] - first[1] <= gap_s, merge)
    context = CheckContext(DB, Scope(("run",)), None, False, False, Thresholds())
    stretches = context.stretches(f"SELECT 0 AS subject, unnest({moments}::INT[]) AS at_s", gap_s)
    assert [(stretch.start_s, stretch.end_s, stretch.moments) for stretch in stretches] == joined
    assert sum(count for *_, count in joined) == len(moments)
