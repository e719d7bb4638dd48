import sys

import pytest


@pytest.fixture(autouse=True)
def in_a_new_directory(tmp_path, monkeypatch):
    """Loading a target adds to the search path and the modules, which the next test must not see."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
