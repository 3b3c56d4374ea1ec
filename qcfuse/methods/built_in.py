"""The methods that come with QCFuse, by name."""

from dataclasses import replace

from qcfuse.fusion.selector import Selector
from qcfuse.methods.baselines import CacheBlend, DraftGuided, Epic, Random, Reuse
from qcfuse.methods.query_attention import QueryAttention

_PAPER = QueryAttention(
    name="qcfuse-paper", encoding="bare", sink_share=0, quote_boost=1, corrected=False, cautious=False
)

BUILT_IN: tuple[Selector, ...] = (
    QueryAttention(),
    _PAPER,
    replace(_PAPER, name="qclast", critical_layers="last"),
    replace(_PAPER, name="qcall", critical_layers="all"),
    replace(_PAPER, name="prophetkv", anchor_rule="all", critical_layers="all"),
    replace(_PAPER, name="fusionrag", anchor_rule="none", critical_layers="last"),
    CacheBlend(),
    DraftGuided(),
    Epic(),
    Random(),
    Reuse(),
)
