"""The package's imports point one way, and its folders stay small."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import dstl_models
import pytest

ROOT = Path(dstl_models.__file__).parent


def import_graph():
    """What each module imports, including inside functions and for type checking."""
    paths = {
        ".".join(("m", *p.relative_to(ROOT).with_suffix("").parts)): p for p in ROOT.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        imported = graph[name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                for alias in node.names:
                    submodule = f"{base}.{alias.name}"
                    imported.add(submodule if submodule in modules else base)
    return graph


@pytest.mark.parametrize("depth", [2, None], ids=["folders", "modules"])
def test_no_import_cycle(depth):
    def group(name):
        return tuple(name.split(".")[:depth])

    graph = import_graph()
    assert "m.training.run" in graph["m.commands.train"]
    order = TopologicalSorter()
    for name, imported in graph.items():
        order.add(group(name), *{group(other) for other in imported} - {group(name)})
    order.prepare()


def test_at_most_ten_files_in_a_folder():
    for package in ROOT.rglob("__init__.py"):
        assert sum(path.is_file() for path in package.parent.iterdir()) <= 10, package.parent


def test_the_training_loop_needs_no_library_for_files():
    """bench/gpu.sh trains on machines that have none of these, and no network."""
    absent = ["chardet", "loky", "lvm_read", "matio", "nptdms", "openpyxl", "pymatreader", "pyuff"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "import dstl_models.training.loop, dstl_models.simulators.wheelset"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
