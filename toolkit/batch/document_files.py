"""Converted documents on disk: one file, or a folder with a file for each. They are made from their journal."""

import os
from collections import Counter
from itertools import groupby
from pathlib import Path

from leanvlm.utils.checks import InputError

from .doctags import Page, exported, require_docling
from .own_file import OwnFile
from .table import PENDING, Outcomes, Table
from .table_file import Output

DOCTAGS_PROMPT = "Convert this page to docling."


class DocumentFiles(Output):
    """With `is_folder`, `converted.md` stands for a folder `converted` of such files."""

    def __init__(self, path: Path, is_folder: bool) -> None:
        require_docling()
        super().__init__(path)
        self.suffix, self.folder = path.suffix.lower(), path.with_suffix("") if is_folder else None

    def files(self, table: Table) -> dict[str, OwnFile]:
        """For each document's name. Those that differ only in their suffix or their case keep the suffix."""
        names = [*dict.fromkeys(row.keys["file"] for row in table.rows)]
        if self.folder is None:
            return dict.fromkeys(names, self.file)
        if addresses := [name for name in names if "://" in name or not os.path.lexists(name)]:
            raise InputError(f"{addresses[0]:.200} is no file, so its document has no name. Convert it by itself.")
        paths = [Path(os.path.abspath(name)) for name in names]  # noqa: PTH100 - a link keeps its own name
        root = os.path.commonpath([path.parent for path in paths])
        stems = Counter(str(path.with_suffix("")).lower() for path in paths)
        own = [path.with_suffix("") if stems[str(path.with_suffix("")).lower()] == 1 else path for path in paths]
        targets = [self.folder / f"{path.relative_to(root)}{self.suffix}" for path in own]
        if len({str(one).lower() for one in targets}) < len(targets):
            raise InputError("Two documents would be written to one file, since their names are alike. Rename one.")
        return dict(zip(names, map(OwnFile, targets), strict=True))

    def require_replaceable(self, table: Table) -> None:
        for file in self.files(table).values():
            file.require_replaceable()

    def write(self, table: Table, outcomes: Outcomes) -> None:
        files = self.files(table)
        for name, rows in groupby(table.rows, lambda row: row.keys["file"]):
            pages = [
                Page(row.keys["page"] or 1, outcomes.get(row.requests[0].number, PENDING), row.requests[0].question)
                for row in rows
            ]
            files[name].write(exported(Path(name).stem, pages, self.suffix).encode(errors="backslashreplace"))
