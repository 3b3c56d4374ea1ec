"""Running the question ahead of the context, to learn what it looks for."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Model
from qcfuse_kernels import RowLayout, sparse_attention

_SCORES_AT_ONCE = 1 << 24


def probe(
    model: Model, question: Tensor, start: int, before: Callable[[int], KV], layers: Collection[int]
) -> dict[int, Tensor]:
    """The question's rotated queries [rows, heads, head size] at `layers`. No later layer runs.

    `question` [rows] stands at position `start`. `before` gives what it may attend to at a layer:
    the prefix and the anchors, rotated to their true positions.
    """
    found: dict[int, Tensor] = {}
    layouts: dict[int, RowLayout] = {}

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
        if layer in layers:
            found[layer] = queries
        if layer == max(layers):
            return None
        keys, values = KV.join([before(layer), fresh])
        # The keys carry their true positions, so the mask needs only their order.
        if len(keys) not in layouts:
            order = torch.arange(len(keys))
            layouts[len(keys)] = RowLayout(
                [order[-len(question) :]], [order.to(model.device, non_blocking=True)]
            )
        return sparse_attention(queries, keys, values, layouts[len(keys)], model.scale)

    positions = torch.arange(start, start + len(question), device=model.device)
    model.run(question.to(model.device), positions, attend)
    return found


def attention_received(queries: Tensor, keys: Tensor, scale: float, *, causal: bool = False) -> Tensor:
    """[keys]: softmax attention over `keys`, averaged over the heads and rows of `queries`.

    With `causal`, the rows are those of the last keys, and none sees a key after its own.
    """
    (rows, heads, _), (tokens, kv_heads, _) = queries.shape, keys.shape
    grouped = queries.float().unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2) * scale
    columns = keys.float().permute(1, 2, 0)
    order = torch.arange(tokens, device=keys.device)
    total = torch.zeros(tokens, device=keys.device)
    step = max(1, _SCORES_AT_ONCE // (kv_heads * tokens))
    for start in range(0, grouped.shape[1], step):
        scores = grouped[:, start : start + step] @ columns
        if causal:
            own = order[-rows:].repeat_interleave(heads // kv_heads)[start : start + step]
            scores.masked_fill_(order > own[:, None], -torch.inf)
        total += scores.softmax(-1).sum((0, 1))
    return total / (rows * heads)
