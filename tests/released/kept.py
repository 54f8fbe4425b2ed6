"""What each release stored, in a folder named after its commit."""

import gzip
import shutil
from pathlib import Path

RELEASES = FIRST, LATEST = [Path(__file__).with_name(commit) for commit in ("1acadf3", "d2d570d")]


def unpack_store(release, path):
    path.write_bytes(gzip.decompress((release / "store.duckdb.gz").read_bytes()))


def unpack(release, folder):
    """The store, its journals and its salt, as that release left them."""
    unpack_store(release, folder / "tidegauge.duckdb")
    shutil.copytree(release / "journal", folder / "tidegauge.duckdb.journal")
    if (release / "salt").exists():
        shutil.copy(release / "salt", folder / "tidegauge.duckdb.salt")
