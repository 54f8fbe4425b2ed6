from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.rows import T0
from telemetry.files.times import TimeReader, parse_zone


@pytest.mark.parametrize(
    "text",
    [
        "1798000000",
        "1798000000000",
        "2026-12-23T05:26:40+01:00",
        "2026/12/23 04:26:40",
        "23/12/2026 04:26:40",
        "12/23/26 4:26:40 a.m.",
        "23.12.2026, 04:26:40,000",
        "23/Dec/2026:04:26:40 +0000",
        "Wed, 23 Dec 2026 04:26:40 GMT",
        "Mi., 23. Dec. 2026 06:26:40 UTC+02:00",
        "December 22nd, 2026 at 11:26:40 PM GMT-0500",
        "23 Decembre 2026 04:26:40",
        "2026\u5e7412\u670823\u65e5 04:26:40",
    ],
)
def test_one_moment_in_many_spellings(text):
    assert TimeReader().read(text) == T0


@pytest.mark.parametrize(
    ("text", "order", "message"),
    [
        ("01/02/2026 10:00", None, "day first or month first"),
        ("1-2-26 10:00", None, "day first or month first"),
        ("13/01/2026 10:00", "mdy", "not a date in the order mdy"),
        ("01/13/2026 10:00", "dmy", "not a date in the order dmy"),
        ("31/02/2026 10:00", None, "not a date"),
        ("December 2026 10:00", None, "not a date"),
        ("Monday, March 2026 10:00", None, "not a date"),
        ("23 December 10:00", None, "not a date"),
        ("23/12/2026", None, "not a date and time"),
        ("23/12/2026 10:00 CET", None, "not a date and time"),
    ],
)
def test_nothing_is_guessed(text, order, message):
    with pytest.raises(ValueError, match=message):
        TimeReader(date_order=order).read(text)


@given(
    st.integers(10**9, 2 * 10**9),
    st.sampled_from(
        [("%d/%m/%Y", "dmy"), ("%m/%d/%y", "mdy"), ("%d.%m.%Y", None), ("%a %b %d %Y", None), ("%Y %m %d", "dmy")]
    ),
    st.sampled_from([" %H:%M:%S", ", %I:%M:%S %p", ":%H:%M:%S %z"]),
    st.sampled_from(["UTC", "+05:30", "-08:00"]),
)
def test_what_strftime_writes_reads_back(at_s, date_form, clock_form, zone_name):
    (form, order), zone = date_form, parse_zone(zone_name)
    assert TimeReader(zone, order).read(datetime.fromtimestamp(at_s, zone).strftime(form + clock_form)) == at_s
