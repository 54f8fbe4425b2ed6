import pytest

from reports.analysis.statistics import t_quantile


def test_students_t():
    assert [t_quantile(0.995, freedom) for freedom in (5, 11, 22)] == pytest.approx([4.032, 3.106, 2.819], rel=0.02)
