import itertools

from hypothesis import given
from hypothesis import strategies as st

from telemetry.wire.sse import SseDecoder


@given(
    st.lists(
        st.lists(st.binary(max_size=8).filter(lambda b: not {10, 13} & set(b)), min_size=1, max_size=3), max_size=5
    ),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.lists(st.integers(0, 200)),
)
def test_any_legal_stream_gives_its_events(events, newline, bom, cuts):
    fields = (b"".join(b"data: " + line + newline for line in lines) + b": c" + newline + b"id: 1" for lines in events)
    stream, decoder, edges = bom + b"".join(f + newline * 2 for f in fields), SseDecoder(), [0, *sorted(cuts), 999]
    found = [data for a, b in itertools.pairwise(edges) for data, _ in decoder.feed(stream[a:b])]
    assert found == [b"\n".join(lines) for lines in events]
