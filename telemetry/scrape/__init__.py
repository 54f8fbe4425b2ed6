"""Reading servers' own metrics, once a second."""

SAME_START_S = 2  # some exporters' start time wobbles with the clock
PROXY_FALLS = 3  # of a counter, with no restart to explain them
