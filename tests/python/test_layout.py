"""The tree's own order: dependencies point one way, and the docs' links lead somewhere."""

import ast
import graphlib
import re

from settings import ROOT

PACKAGE = ROOT / "python/stillframe"
# The Python package's layers, lowest first. The public modules come above them all.
LAYERS = (
    "_binding",
    ("_arrays.protocol", "_arrays.backends"),
    "_tree",
    "_core",
    "_arrays",
    "_adapters",
)


def test_c_includes_only_the_layers_below_it():
    page = (ROOT / "CONTRIBUTING.md").read_text()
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


def module_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


def imported_by(path, modules):
    """The package's modules that it imports as it loads."""
    return {
        module
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ImportFrom) and node.level == 0
        for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        if name.startswith("stillframe.")
        and (module := name.removeprefix("stillframe.")) in modules
    }


def layer_of(module):
    return next((n for n, layer in enumerate(LAYERS) if module.startswith(layer)), len(LAYERS))


def test_python_imports_have_no_cycle_and_the_core_knows_no_framework():
    paths = {module_of(path): path for path in PACKAGE.rglob("*.py")}
    imports = {module: imported_by(path, paths) for module, path in paths.items()}
    assert "_binding.native" in imports["_core.checkpointer"]
    graphlib.TopologicalSorter(imports).prepare()
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if layer_of(other) > layer_of(module)
    ]
    assert upward == []


def private_names_in(path):
    """Those with one underscore that it uses as attributes of others, or as strings."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_an_adapter_names_its_frameworks_private_parts_in_one_file():
    ours = re.compile(r"_(stillframe_kind|start_over|wait_beside_training)")
    paths = [*(PACKAGE / "_adapters").rglob("*.py"), *PACKAGE.glob("[a-z]*.py")]
    users = {
        module_of(path)
        for path in paths
        for name in private_names_in(path)
        if re.fullmatch(r"_[a-z]\w+", name) and not ours.fullmatch(name)
    }
    adapters = ("accelerate", "dcp", "lightning", "transformers")
    assert users == {f"_adapters.{name}.internals" for name in adapters}


def test_each_source_file_opens_with_its_job():
    paths = [*PACKAGE.rglob("*.py"), *(ROOT / "src").rglob("*.[ch]")]
    assert [path.name for path in paths if not path.read_text().startswith(('"""', "/*"))] == []


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve_and_every_page_is_linked_to():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
    pages, reached, broken = [*pages, *(ROOT / "docs").rglob("*.md")], set(), []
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


def test_every_path_that_the_guide_for_contributors_names_exists():
    page = (ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`((?:src|python|tests|bench|docs|include)/[\w./-]*)`", page)
    assert len(paths) > 50
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []
