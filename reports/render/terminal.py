"""A document in the terminal. Charts and queries are left to the other forms."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text as RichText

from reports.blocks import Bullets, Document, Heading, Link, Table, Text
from reports.words import printable

_STYLES = {"good": "bold green", "bad": "bold red", "warn": "bold yellow", "plain": ""}


def plain(text: object, style: str = "") -> RichText:
    return RichText(printable(text.text if isinstance(text, Link) else text), style=style)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1 here, which is our code for a missed SLO."""
        self.quiet = True
        raise BrokenPipeError


def make_console(stderr: bool = False) -> Console:
    console = _Console(stderr=stderr, highlight=False, emoji=False, markup=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    return console


def table(block: Table) -> RichTable:
    shown = RichTable(box=box.SIMPLE_HEAD if block.header else None, show_header=bool(block.header), show_edge=False)
    for name in block.header or ["", ""]:
        shown.add_column(plain(name), overflow="fold")
    for row in block.rows:
        shown.add_row(*map(plain, row))
    return shown


def show(document: Document) -> None:
    console = make_console()
    console.print(plain(document.title, "bold"))
    if document.subtitle:
        console.print(plain(document.subtitle, "dim"), soft_wrap=True)
    for block in document.blocks:
        match block:
            case Heading(is_for_charts=False):
                console.print()
                console.print(plain(block.text, "bold cyan" if block.level == 2 else "bold"))
            case Text(is_for_charts=False):
                label = plain(f"{block.label} " if block.label else "", "bold")
                console.print(RichText.assemble(label, plain(block.text, _STYLES[block.tone])), soft_wrap=True)
            case Bullets():
                for item in block.items:
                    console.print(plain(f" - {item}"), soft_wrap=True)
            case Table():
                console.print(table(block))
