"""How a command ends."""

import os

import pytest


@pytest.mark.e2e
@pytest.mark.parametrize("form", ["", "--json"])
def test_files_are_written_though_the_reader_of_the_output_has_left(cli, load, form):
    load.write("day.csv", "sent_at,latency_ms\n2026-12-23T10:00:00Z,120\n")
    load("day.csv")
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    process = cli.start(f"postmortem --html page.html {form}", stdout=writing_end)
    os.close(writing_end)
    assert "Traceback" not in process.communicate(timeout=150)[1]
    assert "Post-mortem" in (cli.folder / "page.html").read_text()
