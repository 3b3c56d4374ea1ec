"""Query-centric KV cache fusion for retrieval-augmented generation.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcfuse.errors import DocumentError, EngineError, ModelError, QCFuseError, RequestError, StoreError
from qcfuse.types import Answer, IndexReport, Passage, Score, Source, Stats

if TYPE_CHECKING:
    from qcfuse.api import QCFuse
    from qcfuse.fusion.method_api import Context, DecodeStep, Selector
    from qcfuse.fusion.methods import QueryAttention
    from qcfuse.generation import Stream

__all__ = [
    "Answer",
    "Context",
    "DecodeStep",
    "DocumentError",
    "EngineError",
    "IndexReport",
    "ModelError",
    "Passage",
    "QCFuse",
    "QCFuseError",
    "QueryAttention",
    "RequestError",
    "Score",
    "Selector",
    "Source",
    "Stats",
    "StoreError",
    "Stream",
]

# These import torch, which `qcfuse --help` should not wait for.
_LAZY = {
    "QCFuse": "api",
    "Stream": "generation",
    "QueryAttention": "fusion.methods",
    "Context": "fusion.method_api",
    "DecodeStep": "fusion.method_api",
    "Selector": "fusion.method_api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qcfuse' has no attribute {name!r}")
    return getattr(import_module(f"qcfuse.{_LAZY[name]}"), name)
