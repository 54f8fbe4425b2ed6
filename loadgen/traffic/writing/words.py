"""The words that all our texts draw on. Each is common, so that most tokenizers make it one token."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from random import Random

THINGS = """time report plan problem question system list number change result order price letter budget model table
account market project service record message rate level process value source design method policy issue product
bridge garden engine window map contract box road book boat door river energy water light paper machine network
picture story answer reason rule test game film song season weather journey station school kitchen village library
airport hotel factory coast farm forest island mountain street tower camera battery cable screen printer truck train
wheel roof floor wall pipe pump signal sensor filter sample meal bread coffee sugar salt fruit harvest loan tax fee
salary profit debt share bond lease survey lesson exam course theory draft chapter article review speech debate vote
law trial claim permit license schedule deadline delay risk error fault repair upgrade delivery package parcel
invoice receipt refund discount shelf basket bottle blanket mirror candle ladder hammer needle fabric leather timber
steel copper glass stone sand snow storm wind cloud shadow colour pattern shape border corner surface layer channel
museum theatre concert festival holiday wedding hospital clinic vaccine diet habit memory
dream promise mistake""".split()  # noqa: SIM905
PEOPLE = """team manager customer teacher driver doctor writer student owner farmer captain client nurse pilot judge
guest engineer friend neighbour family council editor artist lawyer reader visitor supplier partner director worker
coach player author officer scientist designer builder agent committee audience parent child colleague analyst mayor
chef banker tenant sailor singer reporter volunteer inspector assistant""".split()  # noqa: SIM905
ACTIONS = """check open need use change start move want add show call create return update load order review share sign
fix remove accept report replace test measure compare explain describe collect deliver print record select publish
improve reduce increase close cancel approve inspect repair design prepare protect follow reach offer request support
save sort merge parse render count clean watch visit discuss mention ignore reject expect suggest borrow paint pack
launch handle filter export import attach remember notice question consider examine restore convert finish""".split()  # noqa: SIM905
QUALITIES = """new old small large good first last main final early simple long short public local full open heavy clean
different important recent second whole usual common difficult useful clear strong careful quiet cheap expensive
modern ancient northern southern private formal rough smooth narrow wide deep bright dark cold warm dry wet empty
busy slow quick safe rare strange familiar serious minor major annual daily weekly original current previous missing
broken hidden shared standard special natural digital basic complex sudden steady fair honest obvious""".split()  # noqa: SIM905


def pick(random: Random, choices: Sequence[str]) -> str:
    """One of the choices. The earlier ones are picked far more often, as words are in any real text."""
    totals = _zipf_totals(len(choices))
    return choices[bisect.bisect(totals, random.random() * totals[-1])]


@functools.cache
def _zipf_totals(count: int) -> list[float]:
    return list(itertools.accumulate(1 / (rank + 2 + count / 10) for rank in range(count)))


def topic(random: Random, size: int) -> list[str]:
    """A passage comes back to a few things again and again."""
    return [pick(random, THINGS) for _ in range(size)]
