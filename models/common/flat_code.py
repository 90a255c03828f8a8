"""Writes our modules side by side into a checkpoint, the only layout that transformers' remote-code loader follows."""

import re
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

RELATIVE_IMPORT = re.compile(r"^from (\.+[\w.]*) import", re.MULTILINE)
FIRST_IMPORT = re.compile(r"^(?=import \w|from \S+ import )", re.MULTILINE)
ENTRY_POINTS = ("configuration_", "modeling_", "processing_", "image_processing_")  # what an `auto_map` can name
NEVER_RUN = (
    "\n\nif False:  # older transformers copy only the modules named here, and would not get as far as the check\n"
)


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


def shipped_sources(module: str) -> dict[str, str]:
    """`flat_sources`, where the first import checks the libraries' versions, wherever the loader starts."""
    sources = flat_sources(module) | flat_sources(f"{__package__}.version_check")
    return {name: _entry_point(name, sources) if name.startswith(ENTRY_POINTS) else sources[name] for name in sources}


def _entry_point(name: str, sources: dict[str, str]) -> str:
    checked = FIRST_IMPORT.sub("from .version_check import SUPPORTED\n\n", sources[name], count=1)
    needed: set[str] = set()
    waiting = [name]
    while waiting:
        found = {f"{target[1:]}.py" for target in RELATIVE_IMPORT.findall(sources[waiting.pop()])} - needed
        needed |= found
        waiting += found
    imports = "".join(f"    from .{file.removesuffix('.py')} import __name__\n" for file in sorted(needed))
    return checked + (NEVER_RUN + imports if needed else "")


def write_flat_code(module: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in shipped_sources(module).items():
        (folder / name).write_text(text, encoding="utf-8")


class ShipsCode:
    """For a config or processor that is saved with the flat code of `code_module`."""

    _auto_class: str | None

    @property
    def code_module(self) -> str:
        raise NotImplementedError

    def save_code(self, folder: Any) -> None:
        if self._auto_class is None:  # code that came from a repository is flat already, and transformers copies it
            write_flat_code(self.code_module, Path(folder))

    def _upload_modified_files(
        self, working_dir: Any, repo_id: str, files_timestamps: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        """With `push_to_hub`, transformers leaves out the files that were there before it began to save."""
        ours = shipped_sources(self.code_module) if self._auto_class is None else {}
        others = {name: time for name, time in files_timestamps.items() if name not in ours}
        return super()._upload_modified_files(working_dir, repo_id, others, *args, **kwargs)  # type: ignore[misc]
