"""The documents, their chunks and their vectors."""

from qcfuse.rag.catalogue.catalogue import Catalogue, Release
from qcfuse.rag.catalogue.changes import IndexedChunk, Position
from qcfuse.rag.catalogue.rows import Document, chunk_id

__all__ = ["Catalogue", "Document", "IndexedChunk", "Position", "Release", "chunk_id"]
