"""Natural-looking text of a chosen length, cut from a corpus of our own making.

Lengths count pieces: a short common word or a punctuation mark, which most tokenizers make one token.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from random import Random

_WORDS = {
    "who": "team,manager,teacher,driver,doctor,writer,student,owner,farmer,captain,client,nurse,pilot,judge,guest",
    "did": "checked,moved,found,opened,changed,shared,signed,ordered,fixed,wrote,read,sent,kept,built,lost,sold,saw",
    "how": "new,old,small,large,final,early,simple,long,short,green,public,local,second,main,full,open,heavy,clean",
    "what": "report,letter,plan,budget,bridge,garden,engine,window,table,map,contract,list,box,road,book,boat,door",
    "where": "office,station,market,river,school,kitchen,village,library,airport,park,hotel,factory,coast,farm",
    "when": "morning,meeting,storm,holiday,review,weekend,winter,visit,election,summer,lunch,trip,game,night",
}
_SENTENCES = (
    "The {who} {did} the {how} {what} before the {when} .",
    "After the {when} , our {who} {did} a {what} near the {where} .",
    "Please explain why the {who} {did} the {what} at the {where} .",
    "We think that the {how} {what} from the {where} is ready for the {when} .",
    "One {who} {did} the {what} , and another {did} the {how} {what} .",
    "Nobody at the {where} {did} the {what} during the {when} .",
)
_CORPUS_PIECES = 16_384
_RUN_PIECES = 400
_OPENING_RUNS = (3, 3, 3, 3)  # short cuts first, so that two texts part ways before a cache block ends


@functools.cache
def _corpus() -> tuple[str, list[int]]:
    random, choices = Random(0), {f"{{{slot}}}": words.split(",") for slot, words in _WORDS.items()}
    pieces: list[str] = []
    while len(pieces) < _CORPUS_PIECES + _RUN_PIECES:
        for word in random.choice(_SENTENCES).split():
            word = random.choice(choices[word]) if word in choices else word
            pieces.append(word if word in ".," else f" {word}")
    return "".join(pieces), list(itertools.accumulate(map(len, pieces), initial=0))


def prose(key: str, pieces: int) -> str:
    """The same key gives the same text, and a shorter text is a prefix of a longer one."""
    text, offsets = _corpus()
    runs = list(_run_lengths(pieces))
    starts = memoryview(hashlib.shake_128(key.encode()).digest(2 * len(runs))).cast("H")
    return "".join(
        text[offsets[start % _CORPUS_PIECES] : offsets[start % _CORPUS_PIECES + run]]
        for start, run in zip(starts, runs, strict=True)
    )


def count_pieces(text: str) -> int:
    return sum(map(text.count, " .,")) + (not text.startswith(" "))


def _run_lengths(pieces: int) -> Iterator[int]:
    for run in itertools.chain(_OPENING_RUNS, itertools.repeat(_RUN_PIECES)):
        if pieces <= 0:
            return
        yield min(run, pieces)
        pieces -= run


def blocks(salt: str, ids: Sequence[int], block_pieces: float, pieces: int) -> Iterator[str]:
    """One text for each block id, so that equal leading ids give an equal prefix."""
    for index, block_id in enumerate(ids):
        start, end = round(index * block_pieces), round((index + 1) * block_pieces)
        yield prose(f"{salt}/{block_id}", min(end, pieces) - start)
    yield prose(f"{salt}/after/{ids[-1:]}", pieces - round(len(ids) * block_pieces))


def phrase(key: str, chars: int) -> str:
    """Lower-case words, as typed into the FPGA's page."""
    words = prose(key, chars + 2).lower().replace(".", "").replace(",", "").strip()[:chars]
    return words if words == words.rstrip() else words[:-1] + "s"
