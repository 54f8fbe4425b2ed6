"""Writing documents to disk."""

from pathlib import Path

from reports.blocks import Document
from reports.render.html import to_html
from reports.render.markdown import to_markdown
from reports.render.svg import to_svg
from telemetry.errors import BadInput, CannotMeasure


def write_document(document: Document, html: Path | None, markdown: Path | None) -> list[Path]:
    if html:
        write_text(html, to_html(document))
    if markdown:
        text, charts = to_markdown(document, markdown.stem)
        write_text(markdown, text)
        for name, chart in charts.items():
            write_text(markdown.with_name(name), to_svg(chart, background="white"))
    return [path for path in (html, markdown) if path]


def write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and path.suffix == ".duckdb":
            raise BadInput(f"{path} is a store. Name another file.")
        path.write_text(text, encoding="utf-8")
    except (IsADirectoryError, NotADirectoryError, FileExistsError, PermissionError) as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Name a file in a folder of yours.") from None
    except OSError as error:
        raise CannotMeasure(f"Cannot write {path}: {error.strerror}.") from None
