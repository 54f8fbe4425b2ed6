from telemetry.wire.upstreams import backend_of


def test_the_backend_is_the_last_address_tried():
    assert [backend_of(text) for text in ("a:1, b:2", "a:1, vllm", "vllm")] == ["b:2", None, None]
