import re
from pathlib import Path


def test_the_example_in_the_manual_runs():
    (example,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/simulation.md").read_text(), re.S
    )
    names = {}
    exec(example, names)
    assert len(names["rows"]) == 100
