"""Ordinary prefill and decoding, over a request's own contiguous KV."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from qcfuse.engines.base import Step, possible
from qcfuse.engines.embedded.grammars import Matcher
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.packing import Latent
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.recurrence import States, carrying
from qcfuse.fusion.seam import KV, Tailoring, as_ids, sent
from qcfuse.request import Sampling
from qcfuse_kernels import serves

_GREEDY_BELOW = 1e-5


def last_row(hidden: Tensor | None) -> Tensor:
    """[1, hidden size], of a pass that ran to its end."""
    assert hidden is not None
    return hidden[-1:].clone()


def extend(
    model: TransformersModel, kv: KV, tokens: Sequence[int], start: int, states: States | None = None
) -> Tensor:
    """Add `tokens` to the stacked `kv`, which holds `start` already, and return the last one's state.

    A hybrid needs its `states`.
    """
    end = start + len(tokens)
    needs_mask = len(tokens) > 1 and (start or any(window and window < end for window in model.windows))
    quicker = len(tokens) > 1 and serves(kv.keys[0])  # The compiled kernel beats a CPU's SDPA.
    if needs_mask or quicker or any(traits.cap or traits.sinks is not None for traits in model.traits):
        slots = torch.arange(end, device=model.device)
        window = PrefillWindow(
            pad(as_ids(tokens), (start, 0)), slots, range(start, end), wanted_from=end, states=states
        )
        return last_row(recompute(model, kv.layer, [window]))

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        keys, values = kv.keys[layer, :end], kv.values[layer, :end]
        keys[start:], values[start:] = fresh
        seen = slice(-(model.windows[layer] or end), None)
        kept, traits = KV(keys[seen], values[seen]), model.traits[layer]
        if start and isinstance(traits.packing, Latent):
            return traits.packing.attend_last(queries, kept, model.scale)
        keys, values = (half.transpose(0, 1)[None] for half in traits.expand(kept))
        if start == 0:
            return scaled_dot_product_attention(
                queries.transpose(0, 1)[None],
                keys,
                values,
                is_causal=True,
                scale=model.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        # One token needs no mask, so the heads that share a KV head can be rows of one product.
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        return scaled_dot_product_attention(grouped, keys, values, scale=model.scale).flatten(1, 2)

    positions = torch.arange(start, end, device=model.device)
    tailoring = None
    if model.blank and states:
        states.setdefault(end, {})
        tailoring = Tailoring(recur=carrying(states, start, torch.arange(start, end)))
    return last_row(model.run(sent(model, as_ids(tokens)), positions, attend, tailoring))


@torch.inference_mode()
def score(
    model: TransformersModel,
    kv: KV,
    prompt: Sequence[int],
    logits: Tensor,
    answer: Sequence[int],
    states: States,
) -> Tensor:
    """[answer, vocabulary]: the log-probabilities along `answer`, from a prefilled prompt's `logits`."""
    tokens = torch.tensor([*prompt, *answer[:-1]])
    slots = torch.arange(len(tokens), device=model.device)
    hidden = recompute(
        model, kv.layer, [PrefillWindow(tokens, slots, range(len(prompt), len(tokens)), states=states)]
    )
    later = [] if hidden is None else [model.logits(hidden)]
    return torch.cat([logits[None], *later]).log_softmax(-1).cpu()


class Sampler:
    """It follows SGLang, so that both engines draw from one distribution.

    The penalties count only the answer's tokens, and top-p is taken before top-k narrows the choice.
    """

    def __init__(self, sampling: Sampling, matcher: Matcher | None, device: torch.device) -> None:
        self.sampling, self._matcher = sampling, matcher
        self._answer = torch.empty((1, 0), dtype=torch.int64, device=device)
        self._warpers = LogitsProcessorList()
        self._random: torch.Generator | None = None
        if sampling.temperature >= _GREEDY_BELOW:
            self._random = torch.Generator(device)
            self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)
            self._warpers.append(TemperatureLogitsWarper(float(sampling.temperature)))
            if sampling.top_p < 1:
                self._warpers.append(TopPLogitsWarper(sampling.top_p))
            if sampling.top_k:
                self._warpers.append(TopKLogitsWarper(sampling.top_k))

    def _adjusted(self, logits: Tensor) -> Tensor:
        sampling = self.sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = self._answer[0].bincount(minlength=len(logits))
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        if sampling.repetition_penalty != 1:
            penalise = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
            logits = penalise(self._answer, logits[None])[0]
        return self._matcher.mask(logits) if self._matcher else logits

    @torch.inference_mode()
    def step(self, logits: Tensor) -> Step:
        sampling, logits = self.sampling, self._adjusted(logits)
        if self._random is None:
            token = logits[None].argmax(-1, keepdim=True)
        else:
            token = (
                self._warpers(self._answer, logits[None]).softmax(-1).multinomial(1, generator=self._random)
            )
        self._answer = torch.cat([self._answer, token], dim=1)
        chosen = int(token)
        if self._matcher:
            self._matcher.accept(chosen)
        if not sampling.top_logprobs:
            return Step(chosen, chosen in sampling.end_tokens)
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(sampling.top_logprobs, len(logits)))
        likeliest = possible(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return Step(chosen, chosen in sampling.end_tokens, float(logprobs[chosen]), likeliest)


def decode(
    model: TransformersModel,
    advance: Callable[[int, int], Tensor],
    start: int,
    hidden: Tensor,
    sampler: Sampler,
) -> Iterator[Step]:
    """From the last hidden state of `start` tokens. `advance` adds a token at a position, and gives its."""
    yield (step := sampler.step(model.next_logits(hidden)))
    for position in range(start, start + sampler.sampling.max_tokens - 1):
        if step.ends:
            return
        yield (step := sampler.step(model.next_logits(advance(step.token, position))))
