"""Imports run one way."""

import ast
from graphlib import TopologicalSorter

from helpers import ROOT

PACKAGES = ("qcfuse", "kernels/qcfuse_kernels", "eval/qcfuse_eval", "demo/qcfuse_demo")


def imports():
    """For each module, those of ours that it imports, at the top or within a function."""
    files = {
        ".".join(file.relative_to((ROOT / package).parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for package in PACKAGES
        for file in (ROOT / package).rglob("*.py")
    }
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    graph[name].add(inner if inner in files else node.module)
                    assert not (node.module in files and alias.name.startswith("_")), (
                        f"{name} imports {inner}"
                    )
    return {name: used & files.keys() for name, used in graph.items()}


def test_no_modules_import_one_another_in_a_circle():
    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph) > 100


CACHE = "fusion correction kv engines methods models prompt finding monitoring store structure request"
ABOVE = "rag runtime query api upkeep server cli"


def within(name, parts):
    return any(f"{name}.".startswith(f"qcfuse.{part}.") for part in parts.split())


def test_the_caches_side_reaches_nothing_of_the_documents_side_or_above():
    graph = imports()
    reached = {name for name in graph if within(name, CACHE)}
    while new := {other for name in reached for other in graph[name]} - reached:
        reached |= new
    assert "qcfuse.engines.sglang.hooks" in reached
    assert [
        name for name in reached if within(name, ABOVE) or name.startswith(("qcfuse_eval", "qcfuse_demo"))
    ] == []


def test_the_evaluation_does_not_import_the_demo_and_fusion_knows_no_engine():
    forbidden = {
        "qcfuse_eval": ("qcfuse_demo",),
        "qcfuse_kernels": ("qcfuse.", "qcfuse_eval", "qcfuse_demo"),
        "qcfuse.fusion": ("qcfuse.engines", "qcfuse.kv", "qcfuse.store", "qcfuse.methods"),
        "qcfuse.kv": ("qcfuse.engines",),
        "qcfuse.store": ("qcfuse.engines",),
    }
    assert [
        (name, other)
        for name, used in imports().items()
        for package, others in forbidden.items()
        for other in used
        if name.startswith(package) and other.startswith(others)
    ] == []
