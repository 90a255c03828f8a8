"""Copying modules into a checkpoint's folder side by side, the only layout that remote code may have."""

import os
import re
from functools import partial
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from transformers.utils import PushToHubMixin

RELATIVE_IMPORT = re.compile(r"^from (\.+[\w.]*) import", re.MULTILINE)
FIRST_IMPORT = re.compile(r"^(?=import \w|from \S+ import )", re.MULTILINE)
ENTRY_POINTS = ("configuration_", "modeling_", "processing_", "image_processing_")  # what an `auto_map` can name
NEVER_RUN = (
    "\n\nif False:  # older transformers copy only the modules named here, and would not get as far as the check\n"
)

Folder = str | os.PathLike[str]


def _dependencies(module: str) -> dict[str, str]:
    """`module` and all that it imports relatively, each under its name without the package."""
    found: dict[str, str] = {}
    for current in (waiting := [module]):
        package, _, name = current.rpartition(".")
        if name not in found:
            waiting += [resolve_name(target, package) for target in RELATIVE_IMPORT.findall(_source(current))]
        if found.setdefault(name, current) != current:
            raise ImportError(f"{found[name]} and {current} would both become {name}.py. Rename one.")
    return found


def flat_sources(module: str) -> dict[str, str]:
    """File name to text, for `module` and all that it imports relatively, with those imports made flat."""
    flatten = partial(RELATIVE_IMPORT.sub, lambda line: f"from .{line[1].rpartition('.')[2]} import")
    return {f"{name}.py": flatten(_source(one)) for name, one in _dependencies(module).items()}


def _source(module: str) -> str:
    spec = find_spec(module)
    if spec is None or spec.origin is None or spec.submodule_search_locations is not None:
        raise ImportError(
            f"{module} is not a plain source file, so it cannot be shipped. Import from the module itself."
        )
    return Path(spec.origin).read_text(encoding="utf-8")


def shipped_sources(module: str) -> dict[str, str]:
    """`flat_sources`, with the version check as the first import of every entry point."""
    sources = flat_sources(module) | flat_sources(f"{__package__}.version_check")
    for name, one in _dependencies(module).items():
        if name.startswith(ENTRY_POINTS):
            checked = FIRST_IMPORT.sub("from .version_check import SUPPORTED\n\n", sources[f"{name}.py"], count=1)
            imports = [f"    from .{other} import __name__\n" for other in sorted(_dependencies(one)) if other != name]
            sources[f"{name}.py"] = checked + (NEVER_RUN + "".join(imports) if imports else "")
    return sources


def write_flat_code(module: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in shipped_sources(module).items():
        (folder / name).write_text(text, encoding="utf-8")


class ShipsCode(PushToHubMixin):
    """For a config or processor that is saved with the flat code of `code_module`."""

    @property
    def is_flat(self) -> bool:
        """Whether the class was loaded as remote code, which transformers copies."""
        return getattr(self, "_auto_class", None) is not None

    @property
    def code_module(self) -> str:
        raise NotImplementedError

    def save_code(self, folder: Folder) -> None:
        if not self.is_flat:
            write_flat_code(self.code_module, Path(folder))

    def _upload_modified_files(
        self, working_dir: Folder, repo_id: str, files_timestamps: dict[str, float], *args: Any, **kwargs: Any
    ) -> object:
        """With `push_to_hub`, transformers leaves out the files that were there before it began to save."""
        ours = {} if self.is_flat else shipped_sources(self.code_module)
        others = {name: time for name, time in files_timestamps.items() if name not in ours}
        return super()._upload_modified_files(working_dir, repo_id, others, *args, **kwargs)
