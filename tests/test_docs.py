"""The examples in the manual run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    ["README.md"]
    + [
        f"docs/{name}.md"
        for name in ("products", "formats", "sparse", "float32", "experts", "pytorch", "simulator")
    ],
)
def test_python_examples_run(page):
    examples = re.findall(r"```python\n(import .*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
