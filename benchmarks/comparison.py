"""`compare`'s false alarms and its detection of a 20% slowdown, on the correlated data that its test uses."""

import sys
from pathlib import Path
from random import Random

from rig import check

TESTS = Path(__file__).parent.parent / "tests"
sys.path += [str(TESTS), str(TESTS / "reports/analysis/compare")]
from test_compare import blocks_of, changes, overall  # noqa: E402

TRIALS = 200


def percent_with(verdicts: tuple[str, ...], factor: float) -> float:
    random = Random(f"unseen {factor}")
    pairs = ((blocks_of(random, 1), blocks_of(random, factor)) for _ in range(TRIALS))
    return 100 * sum(overall(list(changes(a, b, 0.05, False))) in verdicts for a, b in pairs) / TRIALS


results = [
    check("false alarms", percent_with(("worse", "better"), 1), "%", at_most=5),
    check("20% slowdowns found", percent_with(("worse",), 1.2), "%", at_least=90),
]
sys.exit(not all(results))
