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

from qcfuse.engines.base import Step
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.seam import KV, as_ids
from qcfuse.request import Sampling

_GREEDY_BELOW = 1e-5


def last_row(hidden: Tensor | None) -> Tensor:
    """[1, hidden size], of a pass that ran to its end."""
    assert hidden is not None
    return hidden[-1:].clone()


def extend(model: TransformersModel, kv: KV, tokens: Sequence[int], start: int) -> Tensor:
    """Add `tokens` to the stacked `kv`, which holds `start` already, and return the last one's state."""
    end = start + len(tokens)
    if len(tokens) > 1 and (start or any(window and window < end for window in model.windows)):
        slots = torch.arange(end, device=model.device)
        window = PrefillWindow(
            pad(torch.tensor(tokens), (start, 0)), slots, range(start, end), wanted_from=end
        )
        return last_row(recompute(model, kv.layer, [window]))

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        keys, values = kv.keys[layer, :end], kv.values[layer, :end]
        keys[start:], values[start:] = fresh
        seen = slice(-(model.windows[layer] or end), None)
        keys, values = keys[seen].transpose(0, 1)[None], values[seen].transpose(0, 1)[None]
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
    return last_row(model.run(as_ids(tokens).to(model.device), positions, attend))


@torch.inference_mode()
def score(
    model: TransformersModel, kv: KV, prompt: Sequence[int], logits: Tensor, answer: Sequence[int]
) -> Tensor:
    """[answer, vocabulary]: the log-probabilities along `answer`, from a prefilled prompt's `logits`."""
    tokens = torch.tensor([*prompt, *answer[:-1]])
    slots = torch.arange(len(tokens), device=model.device)
    hidden = recompute(model, kv.layer, [PrefillWindow(tokens, slots, range(len(prompt), len(tokens)))])
    later = [] if hidden is None else [model.logits(hidden)]
    return torch.cat([logits[None], *later]).log_softmax(-1).cpu()


class _Sampler:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], device: torch.device) -> None:
        self._sampling = sampling
        self._seen = as_ids(prompt)[None].to(device)
        self._prompt_length = len(prompt)
        self._steps = LogitsProcessorList()
        self._random: torch.Generator | None = None
        if sampling.repetition_penalty != 1:
            self._steps.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
        if sampling.temperature >= _GREEDY_BELOW:
            self._random = torch.Generator(device)
            self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)
            self._steps.append(TemperatureLogitsWarper(float(sampling.temperature)))
            if sampling.top_k:
                self._steps.append(TopKLogitsWarper(sampling.top_k))
            if sampling.top_p < 1:
                self._steps.append(TopPLogitsWarper(sampling.top_p))

    @torch.inference_mode()
    def step(self, logits: Tensor) -> Step:
        sampling, scores = self._sampling, logits
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = self._seen[0, self._prompt_length :].bincount(minlength=len(logits))
            scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        scores = self._steps(self._seen, scores[None])
        if self._random is None:
            token = scores.argmax(-1, keepdim=True)
        else:
            token = scores.softmax(-1).multinomial(1, generator=self._random)
        self._seen = torch.cat([self._seen, token], dim=1)
        chosen = int(token)
        if not sampling.top_logprobs:
            return Step(chosen, chosen in sampling.end_tokens)
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(sampling.top_logprobs, len(logits)))
        likeliest = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return Step(chosen, chosen in sampling.end_tokens, float(logprobs[chosen]), likeliest)


def decode(
    model: TransformersModel,
    advance: Callable[[int, int], Tensor],
    prompt: Sequence[int],
    hidden: Tensor,
    sampling: Sampling,
) -> Iterator[Step]:
    """From a prompt's last hidden state. `advance` adds a token at a position, and gives that one's."""
    sampler = _Sampler(sampling, prompt, model.device)
    yield (step := sampler.step(model.next_logits(hidden)))
    for position in range(len(prompt), len(prompt) + sampling.max_tokens - 1):
        if step.ends:
            return
        yield (step := sampler.step(model.next_logits(advance(step.token, position))))
