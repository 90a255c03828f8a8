"""Files with one JSON object per line, as people write them."""

import json
import os
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unicodedata import normalize

from .files import read_text


def numbered_lines(path: Path, errors: str = "strict") -> list[tuple[int, str]]:
    """Those that are not blank. Files that were joined have a byte-order mark within."""
    lines = (line.lstrip("\ufeff") for line in read_text(path, errors).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def parse_object(line: str, **options: Any) -> dict[str, Any]:
    try:
        fields = json.loads(line, **options)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "nested too deep"
        raise ValueError(f"not valid JSON ({cause}). Each line must hold one whole object.") from error
    if not isinstance(fields, dict):
        raise ValueError('not an object. Write {"image": "a.png", "question": "..."}.')
    return fields


def refuse_slips(fields: dict[str, Any], known: Collection[str]) -> None:
    """Other fields are the user's own, but a mistyped name must not lose its value."""
    for name in (name for name in fields if name not in known):
        if meant := get_close_matches(name.lower(), [field for field in known if field not in fields], 1, 0.85):
            raise ValueError(f"unknown field {name!r}. Did you mean {meant[0]!r}?")


def file_named(name: str, listed_in: Path) -> Path:
    """Relative to the list. Windows' backslashes, `~`, and accents as macOS stores them are tried too."""
    spellings = [name, os.path.expanduser(name.replace("\\", "/"))]  # noqa: PTH111 - Path raises for an unknown user
    files = [
        listed_in.parent / one for one in (*spellings, *(normalize(form, spellings[1]) for form in ("NFC", "NFD")))
    ]
    file = next(filter(os.path.isfile, files), files[0])
    if os.path.exists(file) and not file.is_file() and not file.is_dir():  # noqa: PTH110 - Path raises on long text
        raise ValueError(f"{file} is a pipe or a device, which cannot be read twice. Save it as a file.")
    return file
