"""How many sound texts are taken for flawed, and how many planted flaws are found: `python flaws.py [SEED]`.

The sound texts are real files of this Python's packages and of the system's translations, and base64 of real binaries.
Each is cut at a random length, as a token limit would. Replies that discuss tags, and loops under a forced length, are
made up. Nothing here has a prompt that could excuse it.
"""

import base64
import gettext
import json
import math
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from random import Random

from rig import check

from loadgen.traffic.prose import prose
from telemetry.records import Flaw, Outcome, Request
from telemetry.wire.flaws import flaw_of
from telemetry.wire.flaws.exchange import Exchange

EACH = 1500
random = Random(sys.argv[1] if sys.argv[1:] else "held out")
ROOTS = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
TAGS = ("<tool_call>", "</tool_call>", "<|im_end|>", "<|im_start|>", "<|eot_id|>", "[TOOL_CALLS]", "<start_of_turn>")
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Bergen"}}\n</tool_call>'
DISCUSSIONS = (
    "The model wraps each call in `{tag}`, and the server's parser takes it out.",
    "If you see {tag} in the output, the parser is off.",
    "{tag} marks where one part ends.",
    'Look for "{tag}" in the raw text.',
    "Qwen's template uses {tag}. For example:\n\n{call}\n\nThe server then parses it.",
    "It looks like this:\n```xml\n{call}\n```",
    "- **{tag}**: a special token",
    "模型会输出{tag}标记。",
    "The marker ({tag}) is one token.",
)


def files(*patterns):
    return sorted(
        p for root in ROOTS for pattern in patterns for p in root.rglob(pattern) if 200 < p.stat().st_size < 1e6
    )


def cut(text):
    return text[: round(math.exp(random.uniform(math.log(100), math.log(8000))))]


def from_a_line(path):
    lines = path.read_text(errors="ignore").splitlines(keepends=True)
    return "".join(lines[random.choice((0, random.randrange(len(lines)))) :])


def tables():
    texts = (path.read_text(errors="ignore") for path in files("*.md", "*.rst", "METADATA"))
    found = [
        text[text.rfind("\n\n", 0, at) + 1 :]
        for text in texts
        for rule in ("|--", "| --", "+--", "== ==")
        if (at := text.find(rule)) > 0
    ]
    return found + [path.read_text(errors="ignore") for path in files("*.csv")]


def translations():
    for path in sorted(Path("/usr/share/locale").rglob("*.mo")):
        try:
            with path.open("rb") as file:
                texts = [text for text in gettext.GNUTranslations(file)._catalog.values() if not text.isascii()]
        except (OSError, ValueError, IndexError):
            continue
        if len(texts) > 30:
            yield texts


def sound_texts():
    code, data, binaries = (
        files("*.py", "*.js", "*.h", "*.html", "*.css"),
        files("*.json"),
        files("*.so", "*.png", "*.pyc"),
    )
    in_tables, languages = tables(), list(translations())
    assert languages, "it needs the translations in /usr/share/locale"
    for _ in range(EACH):
        fence = random.choice(("", "```\n", "Here it is:\n\n```text\n"))
        yield "code", fence + cut(from_a_line(random.choice(code))), False
        yield "JSON", fence + cut(random.choice(data).read_text(errors="ignore")), False
        yield "base64", fence + cut(base64.b64encode(random.choice(binaries).read_bytes()[:6000]).decode()), False
        yield "tables", cut(random.choice(in_tables)), False
        yield "other scripts", cut(random.choice(" \n").join(random.sample(random.choice(languages), 30))), False
        between = random.choice(("\n", " | ", ", "))
        yield "many scripts", cut(between.join(random.choice(texts) for texts in random.sample(languages, 30))), False
        said = random.choice(DISCUSSIONS).format(tag=random.choice(TAGS), call=CALL)
        yield "about tags", f"{words(40)}.\n{said}\n{words(20)}", False
        yield "forced loops", words(random.randint(20, 100)) + random.choice(("\n", words(8), words(30))) * 40, True


def words(count):
    return prose(str(random.random()), count)


def flawed_texts():
    """Garbling is drawn from pieces of the translations, with half of them in English."""
    languages = list(translations())

    def token():
        text = random.choice(random.choice(languages)) if random.random() < 0.5 else words(20)
        start = random.randrange(len(text))
        return text[start : start + random.randint(1, 5)]

    for _ in range(EACH // 5):
        opening = random.choice(("", words(50)))
        yield Flaw.REPETITION, opening + random.choice(("!", "G", " the", " no,")) * random.randint(64, 2000)
        yield Flaw.REPETITION, opening + words(random.randint(6, 60)) * random.randint(10, 40)
        yield Flaw.GARBLED, opening + "".join(token() for _ in range(random.randint(64, 500)))
        yield Flaw.LEAKED_MARKUP, opening + random.choice((f"\n{CALL}", "<|im_end|>", "<|im_start|>user\n"))


def judged(text, is_forced=False):
    record = Request("r", 0, "chat", Outcome.OK, output_tokens=len(text) // 4, forced_length=is_forced)
    return flaw_of(Exchange(record=record, content=text))


sound, flagged = list(sound_texts()), Counter()
for kind, text, is_forced in sound:
    if flaw := judged(text, is_forced):
        flagged[kind] += 1
        print(f"{kind}, taken for {flaw}: {json.dumps(text[-150:], ensure_ascii=False)}")
print(f"{len(sound):,} sound texts; flagged: {dict(flagged)}")
planted = Counter((flaw, judged(text) is flaw) for flaw, text in flawed_texts())
for flaw in dict.fromkeys(flaw for flaw, _ in planted):
    print(f"planted {flaw}: {planted[flaw, True]} of {planted[flaw, True] + planted[flaw, False]} found")
sys.exit(not check("sound texts flagged", 1000 * flagged.total() / len(sound), "in 1,000", at_most=1))
