"""How far the master's monotonic clock is from a worker's."""

import math

SAMPLES_TO_SYNC = 5
DRIFT_S = 0.005  # how wrong the estimate may be before it is moved during a run


class Skew:
    """An estimate of the master's clock less ours.

    The master reads its clock between our send and our receipt, so each exchange bounds the difference both ways.
    The estimate is the middle of the bounds that the quickest exchange gave.

    During a run the estimate is held still, since any change could make back-to-back requests seem to
    overlap. It moves only when an exchange proves it wrong by more than DRIFT_S.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.samples = 0
        self._best_trip_s = math.inf

    def observe(self, sent_s: float, master_s: float, received_s: float, running: bool) -> None:
        low_s, high_s = master_s - received_s, master_s - sent_s
        self.samples += 1
        if not running and high_s - low_s < self._best_trip_s:
            self.seconds, self._best_trip_s = (low_s + high_s) / 2, high_s - low_s
        elif not low_s - DRIFT_S <= self.seconds <= high_s + DRIFT_S:
            self.seconds, self._best_trip_s = min(max(self.seconds, low_s), high_s), math.inf
