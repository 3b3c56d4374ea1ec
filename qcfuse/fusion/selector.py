"""What a fusion method implements. The built-in ones, in `qcfuse.methods`, use nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from qcfuse.fusion.context import Context
from qcfuse.fusion.decode_step import DecodeStep


class Selector(ABC):
    """A fusion method: it scores the cached tokens, and the top `ratio` of them are recomputed."""

    name: str = "custom"
    """What the stats call it."""
    encoding: str = "primed"
    """What stands before a chunk when its KV is computed: nothing if "bare", and else a fixed chat opening.

    With "kin", a chunk that shares a template with others also gets made-up passages of that template.
    """
    primer_text: str | None = None
    """Text to prime with, in place of the built-in passages."""
    corrected: bool = False
    """Whether to add the model's fitted correction, if it has one. That is for the plain primed KV only."""
    cautious: bool = False
    """Whether a request that gives no ratio computes more where its passages look alike."""
    anchor_rule: str = "high-norm"
    """Which of a chunk's tokens the probe sees: "high-norm", "low-norm", "attention", "none" or "all"."""
    anchor_share: float = 0.1
    """How many of them, for the first three rules and for `score_anchors`."""
    encode_adapter: Path | None = None
    """A LoRA adapter that is on while a chunk is encoded, and at no other time."""
    row_adapter: Path | None = None
    """One that is on for the rows that a fused prefill computes, from the first passage to the question."""

    @abstractmethod
    def score(self, context: Context) -> Tensor:
        """[tokens]: how much each of `context.tokens` deserves recomputing."""

    def layers_to_probe(self, context: Context) -> Sequence[int]:
        """The layers whose attention `score` will ask for. Others cost a probe when they are asked for."""
        return ()

    def choose_ratio(self, context: Context, scores: Tensor, ratio: float) -> float:
        """The share of the tokens to recompute, given the request's. A request for 0 or 1 gets just that."""
        return ratio

    def layer_budget(self, context: Context) -> Sequence[float] | None:
        """For each layer, the share of the selected tokens that is recomputed there. It may only fall.

        Those that score highest go deepest. None takes all of them through every layer.
        """
        return None

    def correct_kv(self, context: Context, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """What to place at a layer, in this prompt, for what `context.kv(layer)` gives."""
        return keys, values

    def recompute_while_decoding(self, step: DecodeStep) -> Tensor | None:
        """Which of `step.positions` to recompute before the answer's next step, as indices into them."""
        return None

    def primer_for(self, tokens: Sequence[int]) -> Sequence[int] | None:
        """Token ids to encode a chunk behind, after the primer. None leaves that to `encoding`.

        The same chunk must always get the same, since they are part of its entry's name.
        """
        return None

    def transform_kv(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """What to store for a chunk. All four are [layers, tokens, KV heads, head size]."""
        return keys, values

    def score_anchors(self, keys: Tensor, values: Tensor) -> Tensor | None:
        """[tokens]: the highest become a chunk's anchors. None leaves the choice to `anchor_rule`."""
        return None


def overrides(selector: Selector | None, hook: str) -> bool:
    return selector is not None and getattr(type(selector), hook) is not getattr(Selector, hook)
