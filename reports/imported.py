"""What an import did, as a document."""

from reports.document import Block, Bullets, Document, Table, Text
from reports.words import count, number
from telemetry.store.db import Row


def import_document(result: Row) -> Document:
    rows: list[list[str]] = []
    blocks: list[Block] = [Table(["file", "format", "rows", "new", "passed over", "bad"], rows)]
    for file in result["files"]:
        counts = [number(file[key]) for key in ("rows", "added", "passed_over", "bad")]
        rows.append([file["file"], file["format"], *(["as before", "0", "", ""] if file["unchanged"] else counts)])
        if file["bad"]:
            blocks.append(Text(f"{file['file']}: {count(file['bad'], 'bad row')} left out.", "warn"))
            blocks.append(Bullets([f"line {row['line']}: {row['problem']}" for row in file["bad_rows"]]))
        if file["torn_last_line"]:
            blocks.append(Text(f"{file['file']}: its unfinished last line is left for the next import."))
    if result["assumed_timezone"]:
        blocks.append(Text(f"Times without a zone were read as {result['assumed_timezone']}. See --timezone.", "warn"))
    return Document(
        f"Imported {count(result['added'], 'new row')} into run {result['name'] or result['run_id']}", "", blocks
    )
