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


# From the bottom up. A package or module imports only those that come before it.
LAYERS = """
    qcfuse_kernels errors types config utils example cli_options
    fusion models prompt store cache model_profile request outputs finding monitoring engines
    calibration generation query rag maintenance runtime api server
    qcfuse qcfuse_eval qcfuse_demo cli __main__
"""


def layer(name):
    return LAYERS.split().index(name.removeprefix("qcfuse.").partition(".")[0])


def test_each_package_imports_only_those_below_it():
    """So the SGLang plugin loads nothing of the documents, and the evaluation nothing of the command."""
    graph = imports()
    assert [(name, other) for name in graph for other in graph[name] if layer(other) > layer(name)] == []
