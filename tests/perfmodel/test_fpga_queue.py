from perfmodel.scheduler.fpga import VisitorQueue


def test_keystrokes_are_debounced_and_replaced():
    scheduler = VisitorQueue()
    scheduler.keystroke("c", "a", 0)
    scheduler.keystroke("c", "ab", 0.015)
    assert scheduler.take_batch(0.03) == []
    assert [work.prompt for work in scheduler.take_batch(0.036)] == ["ab"]


def test_enters_queue_eight_deep_and_batches_hold_sixteen_clients():
    scheduler = VisitorQueue()
    scheduler.keystroke("c", "dropped", 0)
    for number in range(1, 13):
        scheduler.enter("c", str(number), 0)
    assert [work.prompt for _ in range(12) for work in scheduler.take_batch(1)] == [str(n) for n in range(5, 13)]
    for number in reversed(range(20)):
        scheduler.enter(f"c{number}", "x", number)
    assert scheduler.queue_depth(99) == 4
    assert [work.client for work in scheduler.take_batch(99)] == [f"c{number}" for number in range(16)]
