import subprocess
import sys

import pytest

from leanvlm.runtime import heap

CODE = """
import runpy, sys, psutil
blocks = [b"x" * 100_000 for _ in range(1000)]
del blocks[::2]
before = psutil.Process().memory_info().rss
runpy.run_path(sys.argv[1])["trim_heap"]()
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(not heap.IS_GLIBC, reason="needs glibc")
def test_the_holes_between_live_objects_go_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", CODE, heap.__file__])) > 40e6
