import ast
import sys
from pathlib import Path

import pytest
from transformers.dynamic_module_utils import get_relative_import_files, get_relative_imports

from leanvlm import ChunkedImageModel
from leanvlm.models.families import FAMILIES
from leanvlm.processors.processing_stock import StockProcessor
from leanvlm.processors.shipped_processor import ShippedProcessor
from leanvlm.utils.flat_code import ENTRY_POINTS, flat_sources, shipped_sources

SHIPPED = [
    *(family.model for family in FAMILIES),
    ChunkedImageModel,
    StockProcessor,
    *ShippedProcessor.__subclasses__(),
]


def test_no_two_shipped_modules_share_a_name():
    files = {file for kind in SHIPPED for file in flat_sources(kind.__module__).items()}
    assert len(files) == len(dict(files))


@pytest.mark.parametrize("kind", SHIPPED)
def test_shipped_code_is_flat_and_needs_only_transformers(kind):
    sources = flat_sources(kind.__module__)
    optional = ("einops", "av") if "Megrez" in kind.__name__ else ("einops",) * (kind is ChunkedImageModel)
    assert not {name.removesuffix(".py") for name in sources} & sys.stdlib_module_names
    for node in (node for text in sources.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert node.level == 1
            assert f"{node.module}.py" in sources
        elif isinstance(node, ast.Import | ast.ImportFrom):
            package = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
            assert package in {
                "torch",
                "transformers",
                "numpy",
                "PIL",
                "jinja2",
                "accelerate",
                "pillow_heif",  # within `try`
                *optional,
                *sys.stdlib_module_names,
            }


@pytest.mark.parametrize("kind", SHIPPED)
def test_an_entry_point_names_every_module_that_it_needs(kind, tmp_path):
    """From a folder, transformers 4.57 and 5.5 copy the modules that it names, and then read all that it needs."""
    sources = shipped_sources(kind.__module__)
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    for entry in (tmp_path / name for name in sources if name.startswith(ENTRY_POINTS)):
        named = set(get_relative_imports(entry))
        assert named == {Path(file).stem for file in get_relative_import_files(entry)}
        assert ast.parse(entry.read_text()).body[1].module == "version_check"


@pytest.mark.parametrize(
    ("package", "line", "reason"),
    [
        ("clashing", "from .inner.top import x", "would both become top"),
        ("nested", "from .inner import x", "plain source"),
    ],
)
def test_what_cannot_be_flattened_is_refused(tmp_path, monkeypatch, package, line, reason):
    (tmp_path / package / "inner").mkdir(parents=True)
    for name, text in {"__init__": "", "top": line, "inner/__init__": "", "inner/top": "x = 1"}.items():
        (tmp_path / package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=reason):
        flat_sources(f"{package}.top")
