"""What an engine offers, and what it answers."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from qcfuse.engines.chunk_store import ChunkStore
from qcfuse.fusion.interface import KVSpec
from qcfuse.fusion.select import Scored
from qcfuse.outputs import PrefillInfo, TokenStream
from qcfuse.prompt.tokens import Chunk, ContextWindow
from qcfuse.request import EncodeParams, Request
from qcfuse.store.passage_tables import Removed
from qcfuse.utils.trace import Trace

TOO_COMPLEX = "A JSON schema in the request is too complex to follow. Make it smaller or simpler."


class Engine(Protocol):
    """Safe to call from several threads."""

    stored_kv_spec: KVSpec
    """The shape and dtype of stored KV, all ranks together."""
    memory: str
    """Says how much KV is kept in memory."""
    window: ContextWindow

    @property
    def chunks(self) -> ChunkStore | None:
        """Its KV store, if that is in this process. Measurements look into it."""

    def generate(self, request: Request, trace: Trace) -> TokenStream:
        """One step a token, the end token included. Closing it cancels the request."""

    def score(self, request: Request) -> tuple[PrefillInfo | None, Tensor]:
        """The `Scores` alone. A token that is not among the likeliest may have minus infinity."""

    def swap_out(self, request: Request, folder: Path) -> bool:
        """Free a request's memory until its next step, with a file in `folder`. False if it cannot."""

    def inspect(self, request: Request) -> Scored:
        """Run a request only until its method has scored the cached tokens."""

    def precompute(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> int:
        """Store the KV of those chunks that lack it, and return how many did."""

    def encode_later(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        """Like `precompute`, when the engine has time."""

    def forget(self, passage_ids: Sequence[str]) -> int:
        """Remove these passages' KV, and return the number of entries."""

    def catch_up(self, removed: Callable[[int | None], Removed], epochs: Collection[str]) -> None:
        """Keep nothing that is in the store's log of removals, and no prefix but of these eras."""

    def can_correct(self, name: str, primer: tuple[int, ...]) -> bool:
        """Whether it has that correction, and that suits its weights."""

    def warm_up(self) -> None:
        """Do now what would slow the first request."""

    def check(self) -> None:
        """Raise `EngineError` unless it can take requests."""

    def require_alive(self) -> None:
        """Raise `EngineError` if it has stopped, and nothing will bring it back."""

    def close(self) -> None: ...
