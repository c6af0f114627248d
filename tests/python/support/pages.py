"""The docs' own examples, for tests to run."""

import re

from helpers import ROOT


def examples(page):
    """The ```python blocks of docs/PAGE.md, in order."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert blocks, f"docs/{page}.md has no Python example"
    return blocks
