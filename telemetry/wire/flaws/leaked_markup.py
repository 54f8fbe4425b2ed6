"""A tool call's tags, or a template's special tokens, in what the user reads.

A reply that speaks of one does so in a sentence or in code, and then any example in it is meant. A client that puts the
tags in its own prompt means to parse them. `<think>` is no flaw: many servers leave it to the client.
"""

import re

from telemetry.wire.flaws.exchange import Exchange

_MARKUP = re.compile(
    r"<[|\uff5c][\w\u2581|\uff5c]{2,40}[|\uff5c]>"  # as in <|im_end|>, and DeepSeek's with wide bars
    r"|</?(?:\w+:)?tool_(?:call|calls|response)>|<function=[\w.-]+>|</?(?:start|end)_of_turn>"
    r"|\[(?:TOOL_CALLS|/?INST)\]"
)
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`", re.DOTALL)
_BEFORE_A_MENTION = re.compile(r"(?:[^\W\d][,:]? |[\"'(*\u201c\u2018\u3000-\u9fff\uff00-\uffef]|^(?:[-*] )?)\Z")
_AFTER_A_MENTION = re.compile(r" [^\W\dA-Z]| [(\u2013\u2014-]|[\"'*),.:;\u201d\u2019\u3000-\u9fff\uff00-\uffef]")
_NEAR_CHARS = 4


def is_found(exchange: Exchange) -> bool:
    text = exchange.content
    if ("<" not in text and "[" not in text) or not (found := list(_MARKUP.finditer(text))):
        return False
    if any(_MARKUP.search(code) for code in _CODE.findall(text)) or any(_is_mention(text, tag) for tag in found):
        return False
    return not any(exchange.prompt_has(name) for name in {tag[0].strip("<|/>[]") for tag in found})


def _is_mention(text: str, tag: re.Match[str]) -> bool:
    before = text[max(0, tag.start() - _NEAR_CHARS) : tag.start()].rpartition("\n")[2]
    return bool(_BEFORE_A_MENTION.search(before) and _AFTER_A_MENTION.match(text, tag.end()))
