import json

import pytest

import tidegauge
from telemetry.errors import BadInput

# Each test's name, and then its t/s in total, t/s for each, est_ppt and e2e_ttft
ROWS = [
    ("pp1000 (c1)", 4500, 4500, 200, 230),
    ("tg64 (c1)", 40, 40, None, None),
    ("ctx_pp @ d4000 (c2)", 5000, 3000, 1200, 1230),
    ("ctx_tg @ d4000 (c2)", 60, 31, None, None),
    ("pp1000 @ d4000 (c2)", 4000, 2500, 400, 430),
    ("tg64 @ d4000 (c2)", 58, 30, None, None),
]
MARKDOWN = "\n".join(
    [
        "# A title, and a command: --pp 1000 | tee pp1000.log",
        "| model | test | t/s (total) | t/s (req) | est_ppt (ms) | e2e_ttft (ms) |",
        "|:--|--:|--:|--:|--:|--:|",
        *(f"| big | {name} | " + " | ".join(f"{v:.2f} ± 1.50" if v else "" for v in row) + " |" for name, *row in ROWS),
        "llama-benchy (0.4.0)\ndate: 2026-08-16 12:02:31 | latency mode: generation\n",
    ]
)
CSV = "model,test_name,t_s_mean,t_s_std,t_s_req_mean,t_s_req_std,est_ppt_mean,est_ppt_std,e2e_ttft_mean,e2e_ttft_std\n"
CSV += "".join(f"big,{name}," + ",".join(f"{v}.0,1.5" if v else "," for v in row) + "\n" for name, *row in ROWS)


def as_json():
    benchmarks = []
    for (users, depth, is_context), pp, tg in zip(
        [(1, 0, False), (2, 4000, True), (2, 4000, False)], ROWS[::2], ROWS[1::2], strict=True
    ):
        names = ("pp_throughput", "pp_req_throughput", "est_ppt", "e2e_ttft", "tg_throughput", "tg_req_throughput")
        means = {
            name: {"mean": v, "std": 1.5, "values": [v - 1, v + 1]}
            for name, v in zip(names, pp[1:] + tg[1:3], strict=True)
        }
        sizes = {"concurrency": users, "context_size": depth, "prompt_size": 1000, "response_size": 64}
        benchmarks.append(sizes | means | {"is_context_prefill_phase": is_context})
    return json.dumps({"latency_mode": "api", "model": "big", "benchmarks": benchmarks}, indent=2)


@pytest.mark.parametrize(
    "data",
    [
        MARKDOWN,
        MARKDOWN.replace("\n", "\r\n").encode("utf-16"),
        MARKDOWN.encode("cp1252"),
        MARKDOWN.replace("±", "+/-"),
        CSV,
        "\ufeffMy box\n\n" + CSV.replace(",", ";").replace(".", ","),
        as_json(),
    ],
    ids=["markdown", "utf-16", "cp1252", "ascii", "csv", "semicolons", "json"],
)
def test_each_form_is_the_same_grid(load, data):
    load.write("results.txt", data)
    load("results.txt")
    grid = load.report()["grid"]
    figures = ("depth", "users", "cache", "prefill_tokens_per_s", "decode_tokens_per_s_per_user", "ttft_ms")
    assert [[cell[name] for name in figures] for cell in grid["cells"]] == [
        [0, 1, None, 4500, 40, 230],
        [0, 2, None, 5000, 31, 1230],
        [4000, 2, "unknown", 4000, 30, 430],
    ]
    assert [cell["imported"]["prompt_tokens"] for cell in grid["cells"]] == [1000, 4000, 1000]
    assert grid["cells"][0]["imported"]["true_over_named"] == pytest.approx(0.9)
    assert (grid["run"]["model"], grid["verdict"]) == ("big", "unknown")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (CSV.replace("4500.0", "fast", 1), "line 2: ts 'fast' is not a number"),
        (MARKDOWN.replace("4500.00", "fast", 1), "line 4"),
        (MARKDOWN.replace("| 230.00 ± 1.50 |", ""), "line 4: "),
        (CSV.replace("4500.0", "", 1), "line 2: .* has no t/s"),
        (CSV.replace("pp1000 (c1)", "first"), "line 2: 'first' is not a test's name"),
        (CSV.replace("(c2)", "(c0)"), "1 to 1,024 users"),
        (CSV.splitlines()[0], "no results"),
        (CSV.replace("big", "small", 1), "several models"),
        (as_json()[:-20], "not llama-benchy's whole JSON"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_place(load, cli, data, words):
    load.write("results.txt", data)
    with pytest.raises(BadInput, match=words):
        load("results.txt")
    assert not cli.store.exists()


@pytest.mark.e2e
def test_it_is_shown_compared_and_exported_like_any_grid(load, cli):
    load.write("a.json", as_json())
    load("a.json", name="a")
    assert "pp1000 @ d4000 (c2)" in cli("report a --html a.html").out
    cli("export a -o a.tgrun")
    tidegauge.import_files([cli.folder / "a.tgrun"], cli.folder / "other.duckdb")
    assert tidegauge.report("a", cli.folder / "other.duckdb")["grid"]["cells"] == load.report()["grid"]["cells"]
    assert len(cli.json("compare a a")["metrics"]) == 9
