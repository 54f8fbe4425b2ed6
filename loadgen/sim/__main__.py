"""Runs a simulator as a child process: `python -m loadgen.sim KIND OPTIONS_JSON`."""

import json
import sys
from pathlib import Path

import msgspec

from loadgen.sim.fpga import FpgaOptions
from loadgen.sim.gb10 import Gb10Options
from loadgen.sim.host import serve

options_type = {"fpga": FpgaOptions, "gb10": Gb10Options}[sys.argv[1]]
options = options_type(port=0, **json.loads(sys.argv[2]))
if options.log_dir:
    options.log_dir = Path(options.log_dir)
serve(options, lambda addresses: print(msgspec.json.encode(addresses).decode(), flush=True), as_child=True)
