"""The tree's own order: dependencies point one way, and the docs' links lead somewhere."""

import ast
import graphlib
import re

from helpers import ROOT

# Of the Python package, lowest first. A module that none of these matches is the core, below all.
ARRAYS = ("_torch", "_numpy")
FRAMEWORKS = ("dcp", "lightning", "accelerate", "transformers")


def test_c_includes_only_the_layers_below_it():
    page = (ROOT / "docs/architecture.md").read_text()
    layers = re.findall(r"^\| `src/(\w+)` \|", page, re.MULTILINE)
    assert sorted(layers) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    upward = [
        f"{path.relative_to(ROOT)} includes {included}/"
        for place, layer in enumerate(layers)
        for path in (ROOT / "src" / layer).rglob("*.*")
        for included in re.findall(r'#include "(\w+)/', path.read_text())
        if included not in layers[place:]
    ]
    assert upward == []


def imported_by(path):
    """The package's modules that it imports as it loads."""
    return {
        node.module or name.name
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ImportFrom) and node.level
        for name in node.names
    }


def layer_of(module):
    return 2 if module.lstrip("_").startswith(FRAMEWORKS) else int(module.startswith(ARRAYS))


def test_python_imports_have_no_cycle_and_the_core_knows_no_framework():
    imports = {path.stem: imported_by(path) for path in (ROOT / "python/stillframe").glob("*.py")}
    assert "_native" in imports["_checkpointer"]
    graphlib.TopologicalSorter(imports).prepare()
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if layer_of(other) > layer_of(module)
    ]
    assert upward == []


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve_and_every_page_is_linked_to():
    pages, reached, broken = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], set(), []
    for page in pages:
        for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose_of(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
            elif name:
                reached.add(target.resolve())
    assert broken == []
    assert [page.name for page in pages[1:] if page.resolve() not in reached] == []
