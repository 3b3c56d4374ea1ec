"""The embedding model for retrieval."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcfuse.errors import ModelError

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def _load(name: str, device: str | None) -> Any:
    """Load the model from the download cache if it is there. Offline, asking the Hub first takes minutes."""
    # These are slow to import, and callers who bring their own passages never need them.
    from huggingface_hub import try_to_load_from_cache
    from sentence_transformers import SentenceTransformer

    with suppress(Exception):  # It is not a hub name, or is only half downloaded.
        if isinstance(cached := try_to_load_from_cache(name, "modules.json"), str):
            # Load it by path. Given the name, Transformers would still ask the Hub whether it has an adapter.
            return SentenceTransformer(str(Path(cached).parent), device=device, local_files_only=True)
    return SentenceTransformer(name, device=device)


class Embedder:
    """Turns texts into unit vectors with a sentence-transformers model. It is thread-safe."""

    def __init__(self, name: str, device: str | None) -> None:
        from tokenizers import Tokenizer

        try:
            self._model = _load(name, device)
            self._counter = Tokenizer.from_str(self._model.tokenizer.backend_tokenizer.to_str())
        except Exception as error:  # The hub client's and the loader's errors have no common base.
            raise ModelError(
                f"Cannot load embedder {name!r} ({type(error).__name__}). "
                "Name a sentence-transformers model or folder, and check the network."
            ) from error
        self._counter.no_truncation()
        self._counter.no_padding()
        # The prompt and special tokens that the model adds to a text count against its window too.
        prompt = max((self.count_tokens(text or "") for text in self._model.prompts.values()), default=0)
        added = self._counter.num_special_tokens_to_add(False) + prompt
        self.max_tokens: int = self._model.max_seq_length - added
        self._lock = threading.Lock()  # Encoding changes the tokenizer's padding settings.

    def count_tokens(self, text: str) -> int:
        return len(self._counter.encode(text, add_special_tokens=False))

    def documents(self, texts: Sequence[str]) -> NDArray[np.float32]:
        with self._lock:
            vectors = self._model.encode_document(
                list(texts), normalize_embeddings=True, show_progress_bar=False
            )
        return np.asarray(vectors, np.float32)

    def query(self, pieces: Sequence[str]) -> NDArray[np.float32]:
        """[1, dimensions]: the mean direction of a query's pieces."""
        with self._lock:
            vectors = self._model.encode_query(
                list(pieces), normalize_embeddings=True, show_progress_bar=False
            )
        mean = np.asarray(vectors, np.float32).mean(0, keepdims=True)
        return mean / np.linalg.norm(mean)
