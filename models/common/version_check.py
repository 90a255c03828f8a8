"""Says so if transformers is outside the supported range, before an import fails with no explanation."""

import re

import transformers

OLDEST, TOO_NEW = (5, 25), (6, 0)
SUPPORTED = "transformers>={}.{},<{}".format(*OLDEST, TOO_NEW[0])

if not OLDEST <= tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < TOO_NEW:
    raise ImportError(
        f"This model's code needs {SUPPORTED}, and {transformers.__version__} is installed. "
        f"Run: pip install '{SUPPORTED}'"
    )
