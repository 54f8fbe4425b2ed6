import statistics

import pytest

from loadgen.sim.host import simulator
from support.servers import llama_server, llama_timings

SIZES = "--prompt-tokens 300 --output-tokens 24"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--depth 4k", "--depth: '4k' is not a list"),
        ("--users 0", "--users has 0"),
        ("--repeats 0", "--repeats has 0"),
        ("--output-tokens 1", "--output-tokens has 1"),
        ("--profile areba", "Did you mean 'arena'"),
        ("--api embeddings", "streams replies"),
    ],
)
def test_flags_that_cannot_work(cli, flags, words):
    assert words in cli.here(f"grid --target http://127.0.0.1:9 {flags}", status=2).err


@pytest.mark.alone
@pytest.mark.e2e
def test_through_a_proxy_every_replica_gets_the_context_and_a_night_follows_the_cells(cli):
    with simulator("gb10", speed=10, context_tokens=8192) as sim:
        cells = f"--depth 0,2048,8000 --users 1,2 --repeats 2 {SIZES}"
        found = cli.json(f"grid --target {sim.target} {cells} --gpu {sim.gpus[0]} --markdown g.md")
        assert "no cell fits" in cli.error(f"grid --target {sim.target} --depth 9000")
        job = f'[[grid]]\nname = "g"\ntarget = "{sim.target}"\ndepth = [512]\nusers = [2]\nrepeats = 1\n'
        (cli.folder / "n.toml").write_text(f"{job}prompt_tokens = 300\noutput_tokens = 24\n")
        (night,) = cli.json("nightly n.toml")["results"]
    assert [(cell["depth"], cell["users"], cell["cache"]) for cell in found["cells"]] == [
        (0, 1, None),
        (0, 2, None),
        (2048, 1, "confirmed"),
        (2048, 2, "confirmed"),
    ]
    assert found["warnings"] == ["Depth 8,000 was skipped, as past the model's context (it is 8,192 tokens)."]
    assert all(cell["length_ratio"] == 1 and cell["clock_mhz"] == 2400 for cell in found["cells"])
    assert "pp300 @ d2048 (c2)" in (cli.folder / "g.md").read_text()
    assert cli.json("report", found["run"]["run_id"])["grid"]["cells"] == found["cells"]
    assert list(night["values"]) == ["pp300 @ d512 (c2)", "tg24 @ d512 (c2)", "ttft @ d512 (c2)"]


@pytest.mark.alone
@pytest.mark.e2e
def test_a_real_llama_server_agrees_and_says_what_it_is(cli, program, model_file):
    with (cli.folder / "log").open("w") as log, llama_server(program("llama-server"), model_file, log=log) as server:
        found = cli.json(f"grid --target {server} --depth 512,4096 --repeats 2 {SIZES}")
    own = [timing for timing in llama_timings((cli.folder / "log").read_text()) if timing[1][0] == 24]
    (cell,) = found["cells"]
    assert (len(own), cell["cache"], found["skipped"][0]["depth"]) == (2, "confirmed", 4096)
    prefill, decode = (statistics.fmean(rate for _, rate in phase) for phase in zip(*own, strict=True))
    assert (cell["prefill_tokens_per_s"], cell["decode_tokens_per_s"]) == pytest.approx((prefill, decode), rel=0.1)
    facts = found["run"]["server"]
    assert (facts["model_file"], facts["slots"], facts["context"]) == (model_file, "2", "2048")
    assert facts["version"]
