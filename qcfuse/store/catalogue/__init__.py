"""The documents, their chunks and their vectors."""

from qcfuse.store.catalogue.catalogue import Catalogue
from qcfuse.store.catalogue.changes import Chunk, Position
from qcfuse.store.catalogue.rows import Document, chunk_id

__all__ = ["Catalogue", "Chunk", "Document", "Position", "chunk_id"]
