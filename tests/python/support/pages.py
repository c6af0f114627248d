"""The docs' own examples, for tests to run."""

import re

from settings import ROOT


def examples(page):
    """The ```python blocks of docs/guides/PAGE.md, in order."""
    text = (ROOT / "docs/guides" / f"{page}.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert blocks, f"docs/guides/{page}.md has no Python example"
    return blocks
