import gzip

import pytest

from telemetry.files.text import read_small

TEXT = "2026-12-23,12.5,José paid 5 €\n"
PLAIN = "2026-12-23,12.5,plain\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("plain_lines", [0, 100_000], ids=["at once", "2 MB in"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_reads_the_same_in_each_encoding(tmp_path, encoding, plain_lines, pack):
    text = PLAIN * plain_lines + TEXT
    (tmp_path / "t").write_bytes(pack(text.replace("\n", "\r\n").encode(encoding)))
    assert read_small(tmp_path / "t") == text


def test_windows_text_is_known_however_late_its_first_accent_comes(tmp_path):
    (tmp_path / "t").write_bytes(b"plain\n" * 100_000 + TEXT.encode("cp1252"))
    assert read_small(tmp_path / "t").endswith(TEXT)


@pytest.mark.parametrize("nuls", [1, 4, 20_000])
def test_a_log_that_starts_with_nuls_is_still_utf_8(tmp_path, nuls):
    (tmp_path / "t").write_bytes(bytes(nuls) + TEXT.encode())
    assert read_small(tmp_path / "t").lstrip("\0") == TEXT
