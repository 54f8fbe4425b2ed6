import csv
import io
import json

import duckdb
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader

from support.rows import plant, request
from telemetry.store.access import writing


def test_exports(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0, 1.5, error="=1+1"), request(2.25, 9e7)])
    rows = list(csv.DictReader(io.StringIO(cli("export").out)))
    assert [(row["latency_ms"], row["error"]) for row in rows] == [("1.5", "'=1+1"), ("90000000.0", "")]
    assert json.loads(cli("export --format jsonl").out.splitlines()[1])["sent_at"] == "2026-12-23T04:26:42.250000+00:00"
    cli("export -o a.parquet")
    assert duckdb.sql(f"SELECT count(*) FROM '{cli.folder}/a.parquet'").fetchall() == [(2,)]
    cli("export -o a.hlog")
    total = HdrHistogram(1, 10**11, 3)
    reader = HistogramLogReader(str(cli.folder / "a.hlog"), total)
    while reader.add_next_interval_histogram(total):
        pass
    assert (total.get_total_count(), total.get_min_value()) == (2, 1500)
