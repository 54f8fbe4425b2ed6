"""The first promise: a program that follows a release's manual keeps working."""

import gzip
import json

import pytest

from released import pin
from released.kept import LATEST, unpack

PINNED = json.loads(gzip.decompress((LATEST / "interface.json.gz").read_bytes()))
MARKS = {
    **dict.fromkeys((pin.reading, pin.nights, pin.routes), (pytest.mark.e2e,)),
    pin.live_commands: (pytest.mark.e2e, pytest.mark.alone),
}


@pytest.mark.parametrize("observer", [pytest.param(own, marks=MARKS.get(own, ())) for own in pin.OBSERVERS])
@pytest.mark.e2e
def test_every_released_name_is_still_there(tmp_path, observer):
    unpack(LATEST, tmp_path)
    assert PINNED[observer.__name__]
    assert sorted(set(PINNED[observer.__name__]) - set(observer(tmp_path))) == []


def test_every_released_config_key_is_still_taken(tmp_path):
    assert [key for key in PINNED["config_keys"] if not pin.is_config_key(tmp_path, *key.split())] == []
    assert not any(pin.is_config_key(tmp_path, table, "made_up") for table in (*pin.CONFIG_TABLES, "threshold"))


def test_json_keys_have_types_but_no_values_or_places():
    keys = pin.json_keys({"slos": [{"why": None}, {"why": "slow"}], "by_client": {"ada": {"ok": 1}}}, "report")
    assert {"report.slos[].why is a str", "report.by_client.*.ok is a number"} == set(keys)
