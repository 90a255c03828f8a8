"""Writes our modules side by side into a checkpoint, the only layout that transformers' remote-code loader follows."""

import re
from importlib.util import find_spec, resolve_name
from pathlib import Path

RELATIVE_IMPORT = re.compile(r"^from (\.+[\w.]*) import", re.MULTILINE)


def flat_sources(module: str) -> dict[str, str]:
    """File name to text, for `module` and all that it imports relatively, with those imports made flat."""
    sources: dict[str, str] = {}
    owners: dict[str, str] = {}
    waiting = [module]
    while waiting:
        current = waiting.pop()
        package, _, name = current.rpartition(".")
        if owners.setdefault(name, current) != current:
            raise ImportError(f"{owners[name]} and {current} would both become {name}.py. Rename one.")
        if f"{name}.py" not in sources:
            text = _source(current)
            waiting += [resolve_name(target, package) for target in RELATIVE_IMPORT.findall(text)]
            sources[f"{name}.py"] = RELATIVE_IMPORT.sub(lambda line: f"from .{line[1].rpartition('.')[2]} import", text)
    return sources


def _source(module: str) -> str:
    spec = find_spec(module)
    if spec is None or spec.origin is None or spec.submodule_search_locations is not None:
        raise ImportError(
            f"{module} is not a plain source file, so it cannot be shipped. Import from the module itself."
        )
    return Path(spec.origin).read_text(encoding="utf-8")


def write_flat_code(module: str, folder: Path) -> None:
    for name, text in flat_sources(module).items():
        (folder / name).write_text(text, encoding="utf-8")
