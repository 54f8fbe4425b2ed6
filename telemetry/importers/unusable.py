"""Files that people have at hand, and that hold nothing to import. Each refusal says what to give instead."""

import re
from pathlib import Path

from telemetry.errors import BadInput

_AS_A_TRACE = "It has no timings. Replay it with 'tidegauge run replay --trace FILE'"
_SMI_QUERY = "'nvidia-smi --query-gpu=timestamp,clocks.sm,power.draw,utilization.gpu --format=csv -l 1'"
# What each file is, a pattern for its opening, and what to do instead.
_FILES = (
    ("compressed with xz, bzip2 or zstd", r"\A(.{1,2}7zXZ|BZh\d1AY|\(.{1,2}/.)", "Unpack it first"),
    ("a binary journal", r"\ALPKSHHRH", "Give the output of 'journalctl --file FILE --all -o json'"),
    ("a DuckDB file", r"\A.{4,8}DUCK", "Name a store with --store, or write a table out as Parquet"),
    ("a SQLite database", r"\ASQLite format 3", "Write its table out as CSV. opencode's goes to 'run replay --trace'"),
    ("a picture or a PDF", r"\A(.PNG|%PDF|.{4,6}JFIF)", "Give the log that it shows"),
    (
        "a coding agent's session",
        r'"parentUuid"|"type": ?"session_meta"',
        _AS_A_TRACE.replace("no timings", "no outcomes"),
    ),
    ("a trace", r'"input_length"|"conversations"|"hash_ids"|(?i:context ?tokens|request ?tokens)', _AS_A_TRACE),
    (
        "nvidia-smi's CSV without its header",
        r"\A[^\n]*\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}, |\A[^\n]*\d (MHz|W|MiB), ",
        "Leave noheader out of --format, or put the fields of --query-gpu on a first line",
    ),
    (
        "nvidia-smi's screen or its dmon",
        r"\| NVIDIA-SMI |^# ?(gpu|Date) +\w|NVSMI LOG",
        f"Give the output of {_SMI_QUERY}",
    ),
    (
        "one page of /metrics, which has no times",
        r"^# (HELP|TYPE) \S+ |^(vllm|sglang|llamacpp)[:_]\w+[{ ]|^DCGM_FI_",
        "Use 'tidegauge watch', or import from --prometheus",
    ),
    (
        "a kernel log or a journal with no dates",
        r"\A(<\d>)?\[ *\d+\.\d{6}\] ",
        "Use dmesg -T, or journalctl -o short-iso",
    ),
    ("a journal in its export form", r"\A__CURSOR=", "Use journalctl -o json, or -o short-iso"),
    (
        "the summary that 'vllm bench serve' prints",
        r"=+ Serving Benchmark Result =+",
        "Give the JSON that it writes with --save-result --save-detailed",
    ),
    (
        "Locust's summary, with no single requests",
        r"\A[^\n]*(Request Count|User Count),",
        "Give a table with a row for each request, or run the locustfile with 'tidegauge run'",
    ),
    ("a web page", r"(?i:\A<(!doctype html|html))", "Give the data that it shows, as CSV or JSON Lines"),
    ("JSON with a record over several lines", r"\A\{\n", "Put one JSON object on each line, as jq -c does"),
)


def refusal(path: Path, opening: str) -> BadInput:
    for what, pattern, advice in _FILES:
        if re.search(pattern, opening, re.MULTILINE | re.DOTALL):
            return BadInput(f"{path} is {what}. {advice}.")
    return BadInput(
        f"{path} is in no format that tidegauge knows. A request table needs the columns sent_at and latency_ms "
        "(name others with --map sent_at=THEIRS); for an nginx log in your own format, give --log-format."
    )
