"""The paths at which a model can lie: tokenizers opens only those that are UTF-8."""

import os
import re

NOT_UTF8 = re.compile(r"[\ud800-\udfff]")


def utf8_path(path: str) -> str:
    """`path`, or else the way to it from the current folder, which may avoid the name that is not UTF-8."""
    spelt = os.path.relpath(path) if NOT_UTF8.search(path) else path
    if NOT_UTF8.search(spelt):
        raise ValueError(
            f"transformers cannot keep a model in {path}, as that path is not UTF-8. Give it another name."
        )
    return spelt
