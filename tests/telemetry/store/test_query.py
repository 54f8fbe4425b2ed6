from support.rows import plant, request
from telemetry.store.access import writing


def test_sql_reads_the_store_and_nothing_else(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0, error="\x1b[31m[bold]red")])
    assert cli.json("sql", "SELECT sent_at, 1.5 AS x, 'nan'::DOUBLE AS x FROM requests") == [
        {"sent_at": "2026-12-23T04:26:40+00:00", "x": 1.5, "x_3": None}
    ]
    assert "\ufffd[31m[bold]red" in cli("sql", "SELECT error FROM requests").out
    (cli.folder / "a.csv").write_text("a\n1\n")
    for query in ("DELETE FROM requests", "COPY requests TO 'x.csv'", "FROM 'a.csv'", "SELECT 1; SELECT 2", "SELEC"):
        assert cli.error("sql", query).startswith("Error:")
    assert not (cli.folder / "x.csv").exists()
