import math

from loadgen.traffic.recorded import RecordedReader, Stored
from loadgen.traffic.sessions import PauseCap
from telemetry.records import ServerProtocol
from telemetry.wire.prefixes import prefix_hashes


def test_one_prompt_that_shared_a_block_more_does_not_give_it_to_all_that_follow():
    def stored(number, cached_tokens):
        hashes = prefix_hashes(b"s" * 1280 + str(number).encode() * 320, "salt")
        sizes = 400, cached_tokens, 10, 10
        return Stored(f"s{number}", number, number + 0.5, "chat", None, "chat", None, True, True, False, *sizes, hashes)

    reader = RecordedReader(PauseCap(math.inf), ServerProtocol.OPENAI, cache_block_tokens=64)
    _, *later = reader.rows(stored(number, cached) for number, cached in enumerate((0, 256, 320, 256, 0)))
    # The last had met a cold cache, which says nothing of what it shared.
    assert [row.session[0].parts[0].tokens // 64 * 64 for _, row in later] == [256, 320, 256, 320]
