"""Query-centric KV cache fusion for retrieval-augmented generation.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcfuse.errors import DocumentError, EngineError, ModelError, QCFuseError, RequestError, StoreError
from qcfuse.types import Answer, IndexReport, Passage, Score, Source, Stats

if TYPE_CHECKING:
    from qcfuse.api import QCFuse
    from qcfuse.fusion.context import Context
    from qcfuse.fusion.decode_step import DecodeStep
    from qcfuse.fusion.selector import Selector
    from qcfuse.generation import Stream
    from qcfuse.methods.query_attention import QueryAttention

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
    "QueryAttention": "methods.query_attention",
    "Context": "fusion.context",
    "DecodeStep": "fusion.decode_step",
    "Selector": "fusion.selector",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qcfuse' has no attribute {name!r}")
    return getattr(import_module(f"qcfuse.{_LAZY[name]}"), name)
