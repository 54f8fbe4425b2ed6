import pytest

from loadgen.clock import Skew


def test_the_clock_estimate_holds_still_during_a_run_unless_proved_wrong():
    skew = Skew()
    skew.observe(0, 5.04, 0.05, running=False)
    skew.observe(1, 6.001, 1.002, running=False)
    skew.observe(2, 7.0001, 2.0002, running=True)
    skew.observe(3, 8.9, 4, running=True)
    assert skew.seconds == pytest.approx(5, abs=1e-9)
    skew.observe(4, 9.1, 4.001, running=True)
    assert skew.seconds == pytest.approx(5.099)
