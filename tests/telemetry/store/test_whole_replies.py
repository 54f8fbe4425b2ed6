"""Who was left unanswered, where whole replies and streams share a run."""

from support.rows import plant, request


def test_each_is_judged_by_the_silence_that_is_usual_for_it(db):
    served = [request(n, 900, ttft_ms=100, max_gap_ms=30, streamed=True) for n in range(50)]
    served += [request(n, 8000, streamed=False) for n in range(5)]
    left = [
        request(60, 5000, "cancelled", kind="whole", streamed=False),
        request(61, 5000, "cancelled", kind="stream", streamed=True),
        request(
            62, 5000, "cancelled", kind="frozen after a lump", streamed=True, ttft_ms=100, chunks=4, output_tokens=4
        ),
    ]
    plant(db, requests=served + left)
    assert db.tuples("SELECT unanswered FROM requests WHERE outcome = 'cancelled' ORDER BY sent_at") == [
        (False,),
        (True,),
        (True,),
    ]
