"""The real timer and epoll, in a process of their own, since importing them patches it for gevent."""

import json
import subprocess
import sys

import pytest

WAVE = """
import json, socket, time
block = time.sleep
from loadgen.swarm.read_batcher import read_batcher
import gevent

batcher, reads, lags_s = read_batcher(), [], []

class Stream:
    def __init__(self, name, is_urgent=False):
        self.name, self.is_urgent = name, is_urgent
        self.ours, self.theirs = socket.socketpair()
        batcher.add(self.ours.fileno(), self)

    def read(self):
        reads.append([self.name, len(batcher.take_arrivals_s(self.ours.fileno())), self.ours.recv(99).decode()])
        if len(reads) == 1:
            first.theirs.send(b"a")
            wave[-1].theirs.send(b"b")
        if len(reads) == 100:
            block(0.05)
        lags_s.append(batcher.lag_s())

wave, first = [Stream(number) for number in range(200)], Stream("first token", is_urgent=True)
for stream in wave:
    stream.theirs.send(b"a")
batcher.start()
with gevent.Timeout(20):
    while len(reads) <= len(wave):
        gevent.sleep(0.01)
gevent.sleep(0.05)
print(json.dumps([reads, lags_s]))
"""


@pytest.mark.e2e
def test_a_first_token_and_a_stream_with_no_room_left_go_ahead_of_a_wave():
    reads, lags_s = json.loads(subprocess.run([sys.executable, "-c", WAVE], capture_output=True, check=True).stdout)
    ahead = [["first token", 1, "a"], [199, 2, "ab"]]
    assert [read for read in reads[:20] if read in ahead] == ahead
    assert [read for read in reads if read not in ahead] == [[number, 1, "a"] for number in range(199)]
    assert min(lags_s[99:125]) > 0.04  # the reads just after a hold-up know of it, in extra turns too
