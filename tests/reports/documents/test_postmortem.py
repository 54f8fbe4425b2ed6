import re

from reports.analysis.diagnosis.postmortem import diagnose
from reports.documents.postmortem.document import postmortem_document
from reports.render.files import write_document
from reports.render.vega_lite import spec_of
from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.records import Event, Sample


def test_outside_text_stays_text_and_a_long_run_stays_small_with_its_spike(db, tmp_path):
    nasty = "<script>alert(1)</script> [x](http://e) ![i](u) **b** | `c`\n# h"
    rows = [request(n * 20, 91_234 if n == 2000 else 100, ttft_ms=9, visitor=nasty, kind=nasty) for n in range(4320)]
    samples = [Sample(T0 + n, nasty, running=1, output_tokens_total=n % 5) for n in range(9)]
    run = plant(db, run={"name": nasty}, requests=rows, samples=samples, events=[Event(T0, "events", "note", nasty)])
    document = postmortem_document(diagnose(db, [run], Scope(("run",))))
    html, markdown = (path.read_text() for path in write_document(document, tmp_path / "p.html", tmp_path / "p.md"))
    assert "<script" not in html + markdown + "".join(path.read_text() for path in tmp_path.glob("*.svg"))
    assert not re.search(r"(?<!\\)\[[xi]\]|\*\*b|^# h", markdown, re.MULTILINE)
    assert len(html) < 300_000
    latency = next(block for block in document.blocks if "Latency of" in getattr(block, "title", ""))
    assert 91_234 in [point["y"] for point in spec_of(latency.data)["layer"][-1]["data"]["values"]]
