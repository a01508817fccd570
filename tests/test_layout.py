"""The rules of docs/internals/architecture.md that a reader relies on."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCES = sorted((ROOT / "dstl_ops").rglob("*.py"))


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports():
    graph = {module_name(file): set() for file in SOURCES}
    for file in SOURCES:
        package = ".".join(file.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
                graph[module_name(file)] |= {name if name in graph else base for name in names}
    return graph


def test_imports_point_down_and_form_no_cycle():
    def depth(module):
        return {"_ops": 1, "backends": 2}.get(f"{module}.".split(".")[1], 0)

    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)
    assert [(a, b) for a in graph for b in graph[a] if depth(b) < depth(a)] == []


def test_private_names_of_torch_stay_in_one_file():
    users = [x.name for x in SOURCES if re.search(r"\btorch(\.\w+)*\._[A-Za-z]", _code(x))]
    assert users == ["torch_compat.py"]


def test_no_source_relies_on_the_order_of_the_kernel_families():
    """A new family would pass such a test in silence. csrc/common/kernels.h has traits for this."""
    family = r"(?:\w+\.)?\b(?:GAUSSIAN|LAPLACE|RATIONAL_QUADRATIC|ENERGY|POLYNOMIAL)\b"
    ordered = re.compile(rf"[<>]=? {family}|{family} [<>]")
    assert ordered.search("if (kernel.family >= ENERGY)")
    files = [*SOURCES, *(ROOT / "csrc").rglob("*.*")]
    assert [x.name for x in files if ordered.search(x.read_text("utf-8"))] == []


def _code(file):
    return re.sub(r"#.*", "", file.read_text("utf-8"))


@pytest.mark.parametrize("top", ["csrc", "dstl_ops", "models"])
def test_no_folder_has_more_than_ten_loose_files(top):
    sources = [
        x for x in (ROOT / top).rglob("*") if x.suffix in (".py", ".h", ".cpp", ".cu", ".cuh")
    ]
    folders = [file.parent for file in sources]
    assert {folder.name for folder in folders if folders.count(folder) > 10} == set()
