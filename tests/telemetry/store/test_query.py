import re

import pytest

from support.rows import plant, request
from telemetry.store.access import writing


def test_sql_reads_the_store_and_nothing_else(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0, error="\x1b[31m[bold]red")])
    assert cli.json("sql", "SELECT sent_at, 1.5 AS x, 'nan'::DOUBLE AS x FROM requests") == [
        {"sent_at": "2026-12-23T04:26:40+00:00", "x": 1.5, "x_3": None}
    ]
    assert cli.json("sql", "SELECT 1 AS a, 2 AS a_3, 3 AS a") == [{"a": 1, "a_3": 2, "a_3_3": 3}]
    assert "\ufffd[31m[bold]red" in cli("sql", "SELECT error FROM requests").out
    assert cli.json("sql", "SELECT 'a' AS x; -- the end") == [{"x": "a"}]
    (cli.folder / "a.csv").write_text("a\n1\n")
    for query in ("DELETE FROM requests", "COPY requests TO 'x.csv'", "FROM 'a.csv'", "SELECT 1; SELECT 2", "SELEC"):
        assert cli.error("sql", query).startswith("Error:")
    assert not (cli.folder / "x.csv").exists()


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("SELECT repeat('x', 1000000) FROM range(100000)", "over 256 MiB"),
        ("SELECT range(2000000)", "over 1,000,000 items"),
        ("SELECT INTERVAL 1000000000 DAY", "Cast it to VARCHAR"),
        ("COPY (SELECT 1) TO '/no/such/folder/x.csv'", "read-only|disabled"),
        ("COPY requests FROM 'absent.csv'", "read-only|disabled"),
        ("EXPLAIN ANALYZE COPY (SELECT 1) TO 'x.csv'", "disabled"),
        ("IMPORT DATABASE 'absent'", "read-only"),
    ],
)
@pytest.mark.e2e
def test_a_query_that_cannot_be_answered_is_blamed_and_not_the_store(cli, query, said):
    with writing(cli.store) as db:
        plant(db)
    assert re.search(said, cli.error("sql", query))
