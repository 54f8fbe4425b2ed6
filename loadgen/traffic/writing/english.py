"""English sentences, from a grammar. They have only words, commas, full stops and question marks."""

import re
from random import Random

from loadgen.traffic.writing.words import ACTIONS, PEOPLE, QUALITIES, THINGS, pick, topic

_RULES = {
    "sentence": "{clause}.|{clause}, {and} {clause}.|{opener}, {clause}.|{clause} {because} {clause}."
    "|{because} {clause}, {clause}.|{who} {said} that {clause}.|{why} did {who} {do} {what}?"
    "|please {do} {what} {where}."
    "|{where}, {clause}.|{modal} {who} {do} {what} {when}?|there {is} {a} {how} {thing} {where}."
    "|it {is} {how} to {do} {what} {because} {clause}.",
    "clause": "{who} {did} {what}|{what} {is} {very}{how}|{who} {modal} {do} {what} {where}|{who} {did} {what} {when}"
    "|{what} was {did} by {a} {person}|{who} {often} {did} {what} {where}|{who} {tried} to {do} {what}"
    "|{what} {modal} be {did} {when}|{who} had {did} {what} and {what}|{what} {is} {where}|{who} did not {do} {what}",
    "who": "{a} {person}|we|they|{a} {how} {person}|you|she|he|I|{a} {person} {where}|someone|nobody"
    "|{a} {person} who {did} {what}",
    "what": "{a} {subject}|{a} {how} {thing}|{a} {thing}|{a} {thing} of {a} {subject}|{a} {subject} {thing}"
    "|{a} {how} {subject}|{a} {thing} that {who} {did}",
    "where": "{in} {a} {thing}|{in} {a} {subject}|{in} {a} {how} {thing}|{in} {a} {person}",
    "when": "today|again|{before} the {thing}|last {period}|next {period}|this {period}|every {period}|yesterday"
    "|at once|for {few} days|within {few} weeks|{few} years ago|soon|later",
    "a": "the|the|the|this|our|one|that|their|your|each|its|another|my|every|no|any",
    "in": "in|for|on|with|at|from|near|about|under|without|behind|across|inside|against|beside|beyond|through",
    "is": "is|was|seems|looks|became|remains|felt|stayed",
    "modal": "will|can|would|should|could|may|must|might",
    "and": "and|but|so|while|yet|or|although",
    "because": "because|when|if|after|before|since|until|unless|once|whenever",
    "opener": "however|in fact|at first|for example|of course|meanwhile|then|sadly|by contrast|in short|still|even so",
    "said": "said|thought|knew|found|wrote|agreed|heard|feared|argued|hoped|learned|admitted|believed",
    "tried": "tried|wanted|had|decided|began|failed|forgot|planned|refused|promised|managed",
    "often": "also|never|often|already|finally|quickly|only|rarely|simply|carefully|almost|gladly",
    "very": "|very |too |quite |rather |not |fairly |more |less |surprisingly ",
    "why": "why|when|how|where",
    "before": "before|after|during|since",
    "period": "week|year|month|morning|summer|night|spring|winter|quarter|weekend",
    "few": "two|three|several|five|ten|many|six|twelve",
}
_CHOICES = {name: rule.split("|") for name, rule in _RULES.items()} | {
    "thing": THINGS,
    "person": PEOPLE,
    "do": ACTIONS,
    "did": [action.removesuffix("e") + "ed" for action in ACTIONS],
    "how": QUALITIES,
}
_SLOT = re.compile(r"\{(\w+)\}")
_SENTENCES = 6  # in a passage
_SUBJECTS = 4  # the things that a passage keeps coming back to


def write(random: Random) -> str:
    choices = _CHOICES | {"subject": topic(random, _SUBJECTS)}

    def filled(slot: re.Match[str]) -> str:
        chosen = pick(random, choices[slot[1]])
        return _SLOT.sub(filled, chosen) if "{" in chosen else chosen

    sentences = (_SLOT.sub(filled, "{sentence}") for _ in range(_SENTENCES))
    return "".join(f" {sentence[0].upper()}{sentence[1:]}" for sentence in sentences)
