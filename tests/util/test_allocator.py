import platform
import subprocess
import sys

import pytest

COUNT_PAGE_FAULTS = """
import resource, sys
from fewshot_gp._util.allocator import reuse_freed_memory

if sys.argv[1] == "reuse":
    reuse_freed_memory()
b"x" * 2**26
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(5):
    b"x" * 2**26
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is changed.")
def test_a_large_block_is_not_fetched_from_the_system_again(monkeypatch):
    monkeypatch.delenv("MALLOC_MMAP_MAX_", raising=False)
    usual, reused = (
        int(subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS, way])) for way in ("usual", "reuse")
    )
    assert reused < usual / 10
