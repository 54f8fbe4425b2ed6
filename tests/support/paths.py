"""Where the tests find their files."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CAPTURES = ROOT / "tests/captures"
BIN = Path(sys.executable).parent


def shared(name):
    path = ROOT.parent / "shared" / name
    return path if path.exists() else pytest.skip(f"{name} is third-party data, kept outside the project")
