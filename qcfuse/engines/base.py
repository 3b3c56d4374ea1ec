"""The interface that the embedded engine and the SGLang engine both implement."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from qcfuse.engines.chunk_store import ChunkStore
from qcfuse.fusion.interface import KVSpec
from qcfuse.fusion.select import ScoredPrompt
from qcfuse.outputs import PrefillInfo, TokenStream
from qcfuse.prompt.tokens import Chunk, ContextWindow
from qcfuse.request import EncodeParams, Request
from qcfuse.store.passage_tables import RemovalLog
from qcfuse.utils.trace import Trace

TOO_COMPLEX = "A JSON schema in the request is too complex to follow. Make it smaller or simpler."


class Engine(Protocol):
    """Runs the model on tokenised requests, and owns their cached KV. Thread-safe."""

    stored_kv_spec: KVSpec
    """The shape and dtype of stored KV, all ranks together."""
    memory: str
    """A description, for the user, of how much KV is kept in memory."""
    window: ContextWindow

    @property
    def chunks(self) -> ChunkStore | None:
        """The engine's KV store if it is in this process, so that benchmarks can inspect it."""

    def generate(self, request: Request, trace: Trace) -> TokenStream:
        """Stream one output for each token, the end token too. Closing the stream cancels the request."""

    def score(self, request: Request) -> tuple[PrefillInfo | None, Tensor]:
        """Return the log-probabilities along `request.scored`. Unlikely tokens may get minus infinity."""

    def swap_out(self, request: Request, folder: Path) -> bool:
        """Move a request's KV to a file in `folder` until its next step. Return False if it cannot."""

    def inspect(self, request: Request) -> ScoredPrompt:
        """Run a request only until its method has scored the cached tokens."""

    def precompute(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> int:
        """Encode and store the chunks that have no KV yet, and return how many there were."""

    def encode_later(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        """Queue the chunks for encoding in the background."""

    def forget(self, passage_ids: Sequence[str]) -> int:
        """Remove these passages' KV, and return the number of entries removed."""

    def catch_up(self, removed: Callable[[int | None], RemovalLog], epochs: Collection[str]) -> None:
        """Drop the KV of all passages in the store's removal log, and prefixes of other cache epochs."""

    def can_correct(self, name: str, primer: tuple[int, ...]) -> bool:
        """Whether the engine has the named correction, and that correction suits its weights."""

    def warm_up(self) -> None:
        """Do the one-time work that would otherwise slow the first request."""

    def check(self) -> None:
        """Raise `EngineError` unless the engine can take requests."""

    def require_alive(self) -> None:
        """Raise `EngineError` if the engine has stopped for good."""

    def close(self) -> None: ...
