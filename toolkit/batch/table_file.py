"""A table on disk, which is made from its journal."""

from pathlib import Path

from leanvlm.utils.checks import InputError

from ..defaults import DOCUMENT_SUFFIXES
from .own_file import OwnFile
from .table import Outcomes, Table

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*DELIMITERS, ".jsonl", ".ndjson")


class Output:
    """What a job on documents writes. `journal` is a file of answers."""

    def __init__(self, path: Path) -> None:
        self.file = OwnFile(path)
        self.journal = self.file.path.with_name(f"{self.file.path.name}.journal")

    @property
    def own_files(self) -> list[Path]:
        """Those that an earlier run left."""
        unused = self.journal.with_name(f"{self.journal.name}.unused")
        return [self.file.path, self.journal, unused] if self.journal.is_file() else []

    def require_replaceable(self, table: Table) -> None:
        self.file.require_replaceable()

    def write(self, table: Table, outcomes: Outcomes) -> None:
        raise NotImplementedError


class TableFile(Output):
    def __init__(self, path: Path, delimiter: str | None = None) -> None:
        if path.suffix.lower() not in SUFFIXES:
            known = ", ".join((*SUFFIXES, *DOCUMENT_SUFFIXES))
            raise InputError(f"Cannot tell the format of {path}. End --out in one of: {known}.")
        super().__init__(path)
        self.delimiter = delimiter or DELIMITERS.get(path.suffix.lower())

    def write(self, table: Table, outcomes: Outcomes) -> None:
        self.file.write(table.csv(outcomes, self.delimiter) if self.delimiter else table.json_lines(outcomes))
