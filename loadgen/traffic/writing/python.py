"""Python functions. They parse, and they reuse their own names as real code does, but they mean nothing."""

import keyword
import re
from random import Random

from loadgen.traffic.writing.words import ACTIONS, QUALITIES, THINGS, pick, topic

_RULES = {
    "statement": "{new} = {value}|{var}.{verb}({value})|self.{field} = {value}|{new} = self.{function}({var}, {value})"
    "|# {Verb} the {quality} {thing} of each {subject}.|{var} += {value}|{var}[{text}] = {value}"
    '|logger.info("{verb} %s for the {thing}", {var})|{new}, {new} = {function}({var})|assert {test}',
    "block": "if {test}:|for {new} in {many}:|if {test} and {test}:|with {function}({var}) as {new}:|while {test}:",
    "exit": 'return {value}|raise ValueError(f"{quality} {subject}: {{var}}")|return None|return {var}, {value}',
    "test": "{var} is None|not {var}|{value} > {number}|{var} in {many}|{var}.{field} == {value}|len({var}) < {number}"
    "|isinstance({var}, {type})|{var} != {text}",
    "value": "{var}|{var}.{field}|{function}({var})|{number}|{text}|self.{field}|{var}.get({text}, {number})"
    "|{var} * {number}|[]|max({var}, {value})|{var}[{number}]|[x.{field} for x in {many}]|{var} - {value}"
    "|{function}({var}, {field}={value})|True|sum({many}) / len({var})",
    "many": "{var}|{var}.items()|self.{field}s|range({number})|sorted({var})|{function}({var})",
    "field": "{subject}|{thing}|{subject}_{thing}|{quality}_{thing}|{thing}_id",
    "function": "{verb}_{subject}|{verb}_{thing}|_{verb}|{verb}_{quality}_{thing}",
    "text": '"{thing}"|"{subject}"|"{quality}"|"{verb}-{thing}"',
    "type": "str|int|float|list[str]|dict|bool|Path|bytes",
}
_VERBS = [action for action in ACTIONS if not keyword.iskeyword(action)]
_CHOICES = {name: rule.split("|") for name, rule in _RULES.items()} | {
    "thing": THINGS,
    "quality": QUALITIES,
    "verb": _VERBS,
    "Verb": [verb.title() for verb in _VERBS],
    "number": [str(number) for number in (0, 1, 2, 10, 3, 100, 5, 60, 0.5, 1024, 24, 7, 255, 3600)],
}
_SLOT = re.compile(r"\{(\w+)\}")
_BLOCK_CHANCE = 0.3  # that a line opens a nested block
_EXIT_CHANCE = 0.4  # that a nested block ends by returning or raising
_DEEPEST_INDENT = 3
_SUBJECTS = 3  # the things that a function keeps coming back to


def write(random: Random) -> str:
    names = list(dict.fromkeys(topic(random, random.randint(1, 3))))
    choices = _CHOICES | {"subject": topic(random, _SUBJECTS), "var": names}

    def filled(slot: re.Match[str]) -> str:
        if slot[1] == "new":
            names.insert(0, text("{field}"))
            return names[0]
        return text(pick(random, choices[slot[1]]))

    def text(template: str) -> str:
        return _SLOT.sub(filled, template)

    def body(depth: int) -> list[str]:
        lines, indent = [], "    " * depth
        for _ in range(random.randint(1, 7 // depth)):
            if depth < _DEEPEST_INDENT and random.random() < _BLOCK_CHANCE:
                lines += [indent + text("{block}"), *body(depth + 1)]
            else:
                lines.append(indent + text("{statement}"))
        is_exit = depth == 1 or random.random() < _EXIT_CHANCE
        return [*lines, indent + text("{exit}" if is_exit else "{var}.{verb}()")]

    parameters = ", ".join(text(f"{name}: {{type}}") for name in names)
    head = text(f'def {{function}}(self, {parameters}) -> {{type}}:\n    """{{Verb}} the {{quality}} {{subject}}."""')
    return "\n".join(["\n\n", head, *body(1)])
