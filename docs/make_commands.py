"""Prints the command reference from the commands' own help: `python docs/make_commands.py > docs/commands.md`."""

import dataclasses

import typer

from tidegauge.cli import app
from tidegauge.cli.overview import EXAMPLES
from tidegauge.load import Load

OPENING = """# Commands

Made from `--help` by `docs/make_commands.py`.

| Exit status | Meaning |
|---|---|
| 0 | Done, and any SLO met |
| 1 | An SLO missed, or a regression |
| 2 | Bad usage or input, including a wrong key or model and a damaged or newer store |
| 3 | Could not measure: no target or samples, a held store, a full disk, an [unsound run](slos.md#a-runs-verdict) |

`report` shows a run's own SLOs, but its exit status judges only those given with `--slo`. `compare` exits 0 when
the data is too noisy to tell, unless it is `--strict`. `TIDEGAUGE_STORE` sets the default for `--store`.
"""
LOAD_FLAGS = {field.name for field in dataclasses.fields(Load)}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        yield from commands(command, f"{name} ") if hasattr(command, "commands") else [(prefix + name, command)]


def table(options):
    rows = (
        f"| `{' '.join(filter(None, (option.opts[0], option.metavar)))}` | {option.help} | {option.default or ''} |"
        for option in options
    )
    return "\n".join(["| Flag | Meaning | Default |", "|---|---|---|", *rows])


print(OPENING)
found = dict(commands(typer.main.get_command(app)))
shared = [option for option in found["run"].params if option.name in LOAD_FLAGS and option.opts[0].startswith("-")]
print(f"## Load flags\n\n{table(shared)}")
for name, command in found.items():
    arguments = [option.metavar for option in command.params if not option.opts[0].startswith("-")]
    options, names = [o for o in command.params if o.opts[0].startswith("-")], {o.name for o in command.params}
    print(f"\n## {' '.join([name, *arguments])}\n\n{command.help}")
    if "scenario" in names:
        lacking = ", ".join(f"`{option.opts[0]}`" for option in shared if option.name not in names)
        print(f"It takes the load flags{f' except {lacking}' if lacking else ''}.")
        options = [option for option in options if option.name not in LOAD_FLAGS]
    if name in EXAMPLES:
        print(f"\n    {EXAMPLES[name]}")
    if options:
        print(f"\n{table(options)}")
