"""How many pieces of our prose make a prompt of a given length, by the server's count.

Tokens are taken to be a straight line in pieces: so many for the chat template, and so many for each piece. The line
goes through the shortest and the longest prompt that the server has counted.
"""

import msgspec

from loadgen.traffic.prose import TextKind

PLAUSIBLE_TOKENS_PER_PIECE = (0.5, 8.0)
# A smaller error is left alone, since any change moves every block boundary and costs one round of cache misses.
TOLERANCE = 0.02
_MOST_TEMPLATE_TOKENS = 200
_USUAL_TEMPLATE_TOKENS = 30
_LEAST_SPREAD_PIECES = 50  # between two sizes from which a slope can be had


class Calibration(msgspec.Struct):
    tokens_per_piece: float = 1.0
    template_tokens: float = 0.0  # what the chat template adds to a one-message prompt
    source: str | None = None
    shortest: tuple[int, int] | None = None  # its pieces, and its tokens
    longest: tuple[int, int] | None = None
    other_kinds: "dict[TextKind, Calibration]" = {}

    def of(self, kind: TextKind) -> "Calibration":
        """Code and JSON start from the line for prose, and then learn their own."""
        if kind is not TextKind.PROSE and kind not in self.other_kinds:
            self.other_kinds[kind] = Calibration(self.tokens_per_piece, self.template_tokens)
        return self.other_kinds.get(kind, self)

    def pieces(self, tokens: float) -> int:
        """For a part of a prompt."""
        return max(1, round(tokens / self.tokens_per_piece))

    def prompt_pieces(self, tokens: float) -> int:
        """For a whole prompt, template included."""
        return self.pieces(tokens - self.template_tokens)

    def observe(self, pieces: int, tokens: int, source: str) -> None:
        """Learn from a prompt that the server counted."""
        low, high = PLAUSIBLE_TOKENS_PER_PIECE
        is_plausible = low * pieces <= tokens <= high * pieces + _MOST_TEMPLATE_TOKENS
        if self.source not in (None, source) or not is_plausible:
            return
        self.shortest = min(self.shortest or (pieces, tokens), (pieces, tokens))
        self.longest = max(self.longest or (pieces, tokens), (pieces, tokens))
        self.source = source
        if abs(self.template_tokens + self.tokens_per_piece * pieces - tokens) <= max(1, TOLERANCE * tokens):
            return
        (few, few_tokens), (many, many_tokens) = self.shortest, self.longest
        if many >= 2 * few and many - few >= _LEAST_SPREAD_PIECES:
            slope = (many_tokens - few_tokens) / (many - few)
            template = few_tokens - slope * few
        else:  # With one size of prompt, the template's tokens cannot be told from the text's, and any split fits.
            template = min(max(tokens - pieces, 0), _USUAL_TEMPLATE_TOKENS)
            slope = (tokens - template) / pieces
        if low <= slope <= high:
            self.tokens_per_piece, self.template_tokens = slope, max(0.0, template)
