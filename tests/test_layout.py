"""The source has layers: the folders of a crate import each other in one direction."""

import graphlib
import re
from pathlib import Path

import pytest

CRATES = Path(__file__).parent.parent / "crates"


def imports_between_modules(source):
    """For each folder or file at the top of a crate, the others that it names."""
    graph = {}
    for path in source.rglob("*.rs"):
        module, *below = path.relative_to(source).with_suffix("").parts
        code = re.sub(r"//.*", "", path.read_text())
        depth = len(below) + (path.stem != "mod")
        roots = rf"(?:crate::|(?<!super::)(?:super::){{{depth}}})"
        graph.setdefault(module, set()).update(set(re.findall(rf"{roots}(\w+)", code)) - {module})
    return graph


@pytest.mark.parametrize("crate", sorted(path.name for path in CRATES.iterdir()))
def test_no_two_folders_import_each_other(crate):
    source = CRATES / crate / "src"
    folders = {path.name for path in source.iterdir() if path.is_dir()}
    graph = imports_between_modules(source)
    assert graph
    order = graphlib.TopologicalSorter({name: graph[name] & folders for name in folders})
    assert set(order.static_order()) == folders
