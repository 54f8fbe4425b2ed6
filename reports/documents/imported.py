"""What an import did, as a document."""

from reports.blocks import Block, Bullets, Document, Table, Text
from reports.words import count, number
from telemetry.results import Imported


def import_document(imported: Imported) -> Document:
    rows: list[list[str]] = []
    blocks: list[Block] = [Table(["file", "format", "rows", "new", "passed over", "bad"], rows)]
    for file in imported.files:
        counts = [number(amount) for amount in (file.rows, file.added, file.passed_over, file.bad)]
        rows.append([file.file, file.format, *(["as before", "0", "", ""] if file.unchanged else counts)])
        if file.bad:
            blocks.append(Text(f"{file.file}: {count(file.bad, 'bad row')} left out.", "warn"))
            blocks.append(Bullets([f"line {row.line}: {row.problem}" for row in file.bad_rows]))
        if file.used_columns:
            used = [name if name == ours else f"{name} (as {ours})" for name, ours in file.used_columns.items()]
            ignored = ", ".join(file.ignored_columns) or "none"
            blocks.append(Text(f"{file.file}: columns used: {', '.join(used)}. Ignored: {ignored}."))
        blocks += [Text(f"{file.file}: {warning}", "warn") for warning in file.warnings]
        if file.torn_last_line:
            blocks.append(Text(f"{file.file}: its unfinished last line is left for the next import."))
    if imported.assumed_timezone:
        blocks.append(Text(f"Times without a zone were read as {imported.assumed_timezone}. See --timezone.", "warn"))
    return Document(
        f"Imported {count(imported.added, 'new row')} into run {imported.name or imported.run_id}", "", blocks
    )
