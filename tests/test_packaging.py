import tomllib
from pathlib import Path

import leanvlm
from leanvlm.utils.version_check import OLDEST, SUPPORTED
from tests.remote import run_without_leanvlm
from tests.toys import SmallVLMToy

ROOT = Path(__file__).parent.parent


def test_every_source_folder_is_packaged():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in setup["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(setup["packages"])


def test_one_range_of_transformers_is_stated_everywhere():
    assert SUPPORTED in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "OLDEST_TRANSFORMERS ?= {}.{}.0".format(*OLDEST) in (ROOT / "Makefile").read_text()


LOAD_ON_OTHER_VERSIONS = """
import transformers

kinds = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
for version in ("5.17.0", "6.0.0.dev0"):
    for kind in kinds:
        sys.modules["transformers"].__version__ = version
        try:
            kind.from_pretrained("out", trust_remote_code=True)
        except ImportError as error:
            print(error)
"""


def test_a_repository_names_the_versions_that_it_needs(tmp_path):
    leanvlm.convert(SmallVLMToy().save(tmp_path / "source"), tmp_path / "out")
    said = run_without_leanvlm(LOAD_ON_OTHER_VERSIONS, folder=tmp_path).splitlines()
    assert [line.partition(" is installed")[0] for line in said] == [
        f"This model's code needs {SUPPORTED}, and {version}" for version in ["5.17.0"] * 2 + ["6.0.0.dev0"] * 2
    ]
