"""How much an answer depends on each token's KV."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.attention import dense_attention
from qcfuse.fusion.recurrence import States, carrying
from qcfuse.fusion.seam import KV, Tailoring


@torch.enable_grad()
def sensitivity(
    model: TransformersModel,
    exact: KV,
    prompt: Sequence[int],
    answer: Sequence[int],
    recomputed: Tensor,
    states: States,
) -> Tensor:
    """[layers, 2, positions]: the KL along `answer` that a small error in a key or a value would cause.

    `exact` is stacked, and has all that stands before the question. An error reaches the answer directly,
    and through the `recomputed` positions. The result is a sample of the Fisher information: the squared
    gradient when the logits are pushed at random, as far as the model is unsure of them.
    """
    layers, start = exact.keys.shape[:2]
    tokens = torch.tensor([*prompt, *answer[:-1]], device=model.device)
    order = torch.arange(len(tokens), device=model.device)
    rows = torch.cat([recomputed.to(model.device), order[start:]])
    back = rows[:, None] - order
    placed: list[Tensor] = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        for known, new in zip(exact.layer(layer), fresh, strict=True):
            whole = pad(known, (0, 0, 0, 0, 0, len(order) - start))
            placed.append(whole.index_copy_(0, rows, new).requires_grad_())
        seen = (back >= 0) & (back < (model.windows[layer] or len(order)))
        return dense_attention(model.traits[layer], model.scale, queries, KV(*placed[-2:]), seen)

    hidden = model.run_with_gradients(
        tokens[rows], rows, attend, Tailoring(recur=carrying(states, start, rows))
    )
    assert hidden is not None
    logprobs = model.logits(hidden[-len(answer) :]).log_softmax(-1)
    push = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0)).to(model.device)
    gradients = torch.autograd.grad(logprobs, placed, push * (logprobs.detach() / 2).exp())
    sizes = [gradient[:start].float().square().sum((1, 2)) for gradient in gradients]
    return torch.stack(sizes).unflatten(0, (layers, 2)).cpu()
