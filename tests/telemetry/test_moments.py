import pytest

from telemetry.errors import BadInput
from telemetry.moments import parse_moment
from telemetry.units import DAY_S

MIDNIGHT_S = 1_798_156_800  # 2026-12-25
OVERNIGHT = (MIDNIGHT_S - 3600, MIDNIGHT_S + 5 * 3600)


@pytest.mark.parametrize(
    ("text", "after_midnight_s"),
    [
        ("04:22:15", 15735),
        ("4:22", 15720),
        ("23:30:00", -1800),
        ("22:00:00", -7200),
        ("06:00:00.5 UTC", 21600.5),
        ("Dec 24 23:30:00", -1800),
        ("2026-12-25 04:22:15 UTC", 15735),
        ("+90s", -3510),
    ],
)
def test_a_time_as_the_reports_write_it_is_of_the_runs_own_day(text, after_midnight_s):
    assert parse_moment(text, "From", OVERNIGHT) == MIDNIGHT_S + after_midnight_s


def test_a_time_that_a_run_has_twice_needs_its_date():
    week = (MIDNIGHT_S, MIDNIGHT_S + 7 * DAY_S)
    with pytest.raises(BadInput, match=r"several days\. Add the date, as in '2026-12-25 04:22:15'"):
        parse_moment("04:22:15", "From", week)
    assert parse_moment("Dec 27 00:00:01", "From", week) == MIDNIGHT_S + 2 * DAY_S + 1


@pytest.mark.parametrize("text", ["25:00", "Feb 30 04:00:00", "soon"])
def test_other_words_are_refused(text):
    with pytest.raises(BadInput, match="is not a time"):
        parse_moment(text, "From", OVERNIGHT)
