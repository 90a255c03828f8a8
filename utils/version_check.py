"""Says so if torch or transformers is outside the supported range, before an import fails with no explanation."""

import re

import torch
import transformers

OLDEST, TOO_NEW = (5, 25), (6, 0)
OLDEST_TORCH = (2, 6)
SUPPORTED = "transformers>={}.{},<{}".format(*OLDEST, TOO_NEW[0])
SUPPORTED_TORCH = "torch>={}.{}".format(*OLDEST_TORCH)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


_unmet = {}
if not OLDEST <= _release(transformers.__version__) < TOO_NEW:
    _unmet[SUPPORTED] = transformers.__version__
if _release(torch.__version__) < OLDEST_TORCH:
    _unmet[SUPPORTED_TORCH] = torch.__version__
if _unmet:
    raise ImportError(
        "".join(f"This model's code needs {need}, and {found} is installed. " for need, found in _unmet.items())
        + "Run: pip install "
        + " ".join(f"'{need}'" for need in _unmet)
    )
