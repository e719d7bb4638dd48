"""A node's buffers lie in memory that the kernel may fill in huge pages."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

FLAGS_OF_A_THREADS_BUFFER = """
import re
from concurrent.futures import ThreadPoolExecutor
from iceflow.node.allocator import tune_allocator

tune_allocator()
buffers = ThreadPoolExecutor().submit(lambda: [bytes(2**20) for _ in range(8)]).result()
for start, end, flags in re.findall(r"(?ms)^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read()):
    if int(start, 16) <= id(buffers[-1]) < int(end, 16):
        print(flags)
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="it needs glibc and transparent huge pages",
)
def test_the_buffers_of_any_thread_are_advised_to_use_huge_pages():
    assert "hg" in subprocess.check_output([sys.executable, "-c", FLAGS_OF_A_THREADS_BUFFER], text=True).split()


@pytest.mark.parametrize(("chosen", "expected"), [(None, "system"), ("mimalloc", "mimalloc")])
def test_arrow_uses_the_same_heap_unless_the_user_has_chosen(tmp_path, monkeypatch, chosen, expected):
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
    if chosen:
        monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", chosen)
    (tmp_path / "flow.py").write_text("import pyarrow\nprint(pyarrow.default_memory_pool().backend_name)\n")
    checked = subprocess.run([sys.executable, "-m", "iceflow", "check", tmp_path / "flow.py"], capture_output=True)
    assert checked.stdout.decode().split() == [expected]


def test_it_does_so_too_in_a_script_that_has_imported_it_first(monkeypatch):
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
    script = "import pyarrow, iceflow; iceflow.io.Parquet('a'); print(pyarrow.default_memory_pool().backend_name)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["system"]
