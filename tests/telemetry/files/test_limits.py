import gzip

import pytest


@pytest.mark.parametrize("blank", [b"\n", b" \r\n"])
def test_a_gzip_of_blank_lines_is_refused(cli, blank):
    (cli.folder / "a.gz").write_bytes(gzip.compress(blank * (1 << 22)) * 200)
    assert "blank lines in a row" in cli.error("import a.gz")


def test_a_key_of_endless_parts_is_refused(cli):
    (cli.folder / "n.toml").write_text("store = 'a'\n" + ".".join("a" * 30_000) + " = 1\n")
    assert "line 2: a key has over 32 dotted parts" in cli.here("nightly n.toml", status=2).err
