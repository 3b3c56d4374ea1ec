"""Full prefill, sampling and decoding on the embedded engine, over one request's contiguous KV."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from qcfuse.engines.base import TOO_COMPLEX
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.errors import RequestError
from qcfuse.fusion.attention import LatentLayout
from qcfuse.fusion.hybrid import StatesByPosition, recur_from_states
from qcfuse.fusion.interface import KV, ForwardOptions, as_ids, to_device
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.refresh import DecodeRecomputer
from qcfuse.outputs import TokenOutput, allowed_logprobs
from qcfuse.request import SamplingParams
from qcfuse_kernels import native_supports

log = logging.getLogger(__name__)

SPARE_TOKENS = 512
_GREEDY_BELOW = 1e-5


class GrammarMatcher:
    """Constrains one answer to a grammar, with an llguidance matcher."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def mask(self, logits: Tensor) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise RequestError(TOO_COMPLEX)
        return logits.masked_fill(allowed[: len(logits)].to(logits.device) == 0, -torch.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """Makes each request's `GrammarMatcher`. llguidance reads the vocabulary on first use."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        @lru_cache(4)
        def read(ends: frozenset[int]) -> Any:
            from llguidance import LLTokenizer

            size = max(vocabulary, tokenizer.get_vocab_size())
            return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(ends))

        self._read = read

    def matcher(self, sampling: SamplingParams) -> GrammarMatcher | None:
        if sampling.grammar is None:
            return None
        from llguidance import LLMatcher

        return GrammarMatcher(LLMatcher(self._read(sampling.end_tokens), sampling.grammar, log_level=0))


def last_row(hidden: Tensor | None) -> Tensor:
    """Copy the last hidden state, [1, hidden size], of a pass that ran through all layers."""
    assert hidden is not None
    return hidden[-1:].clone()


def extend(
    model: TransformersModel,
    kv: KV,
    tokens: Sequence[int],
    start: int,
    states: StatesByPosition | None = None,
) -> Tensor:
    """Append `tokens` to the stacked `kv`, which holds `start` tokens, and return the last hidden state.

    This is both the full prefill and the decode step. A hybrid model needs its `states`.
    """
    end = start + len(tokens)
    needs_mask = len(tokens) > 1 and (start or any(window and window < end for window in model.windows))
    has_kernel = len(tokens) > 1 and native_supports(kv.keys[0])  # The compiled kernel beats a CPU's SDPA.
    if (
        needs_mask
        or has_kernel
        or any(layer.cap or layer.sinks is not None for layer in model.attention_options)
    ):
        slots = torch.arange(end, device=model.device)
        window = PrefillWindow(
            pad(as_ids(tokens), (start, 0)), slots, range(start, end), outputs_from=end, states=states
        )
        return last_row(recompute(model, kv.layer, [window]))

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        keys, values = kv.keys[layer, :end], kv.values[layer, :end]
        keys[start:], values[start:] = fresh
        visible = slice(-(model.windows[layer] or end), None)
        kept, options = KV(keys[visible], values[visible]), model.attention_options[layer]
        if start and isinstance(options.kv_layout, LatentLayout):
            return options.kv_layout.attend_last(queries, kept, model.scale)
        keys, values = (half.transpose(0, 1)[None] for half in options.expand(kept))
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
    forward_options = None
    if model.is_hybrid and states:
        states.setdefault(end, {})
        forward_options = ForwardOptions(recur=recur_from_states(states, start, torch.arange(start, end)))
    return last_row(model.run(to_device(model, as_ids(tokens)), positions, attend, forward_options))


@torch.inference_mode()
def score(
    model: TransformersModel,
    kv: KV,
    prompt: Sequence[int],
    logits: Tensor,
    answer: Sequence[int],
    states: StatesByPosition,
) -> Tensor:
    """Return the log-probabilities [answer, vocabulary] along `answer`, given the prefill's `logits`."""
    tokens = torch.tensor([*prompt, *answer[:-1]])
    slots = torch.arange(len(tokens), device=model.device)
    hidden = recompute(
        model, kv.layer, [PrefillWindow(tokens, slots, range(len(prompt), len(tokens)), states=states)]
    )
    later = [] if hidden is None else [model.logits(hidden)]
    return torch.cat([logits[None], *later]).log_softmax(-1).cpu()


class Sampler:
    """Samples one answer's tokens by SGLang's rules, so that both engines draw from the same distribution.

    The penalties count only the answer's tokens, and top-p is applied before top-k.
    """

    def __init__(
        self, sampling: SamplingParams, matcher: GrammarMatcher | None, device: torch.device
    ) -> None:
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
    def step(self, logits: Tensor) -> TokenOutput:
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
            return TokenOutput(chosen, chosen in sampling.end_tokens)
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(sampling.top_logprobs, len(logits)))
        likeliest = allowed_logprobs(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return TokenOutput(chosen, chosen in sampling.end_tokens, float(logprobs[chosen]), likeliest)


def decode(
    model: TransformersModel,
    advance: Callable[[int, int], Tensor],
    start: int,
    hidden: Tensor,
    sampler: Sampler,
) -> Iterator[TokenOutput]:
    """Yield an answer's tokens. `advance(token, position)` runs one, and returns its final hidden state."""
    yield (step := sampler.step(model.next_logits(hidden)))
    for position in range(start, start + sampler.sampling.max_tokens - 1):
        if step.ends:
            return
        yield (step := sampler.step(model.next_logits(advance(step.token, position))))


class SequenceKV:
    """A running request's KV, which grows with its answer and can be swapped out to disk."""

    def __init__(
        self, model: TransformersModel, kv: KV, prompt_tokens: int, states: StatesByPosition
    ) -> None:
        self._model, self._states, self._prompt_tokens = model, states, prompt_tokens
        self._kv: KV | IO[bytes] = kv
        self._length = prompt_tokens
        self.decode_recomputer: DecodeRecomputer | None = None
        self.refreshed_rows = 0.0

    @property
    def kv(self) -> KV:
        """The stacked KV, read back to the device first if it was swapped out."""
        if not isinstance(self._kv, KV):
            with self._kv as file:
                file.seek(0)
                self._kv = self._with_room(KV(*torch.load(file, self._model.device, weights_only=True)))
        return self._kv

    def advance(self, token: int, position: int) -> Tensor:
        """Add a token, and return its hidden state."""
        # Few answers come near `max_tokens`, so room is made as needed.
        if position == self.kv.keys.shape[1]:
            self._kv = self._with_room(self.kv)
        if self.decode_recomputer:
            slots = torch.arange(position + 1, device=self._model.device)
            self.refreshed_rows += self.decode_recomputer.before(token, self._model, self.kv.layer, slots)
        hidden, self._length = extend(self._model, self.kv, [token], position, self._states), position + 1
        if position > self._prompt_tokens:
            self._states.pop(position, None)
        return hidden

    def score_in_steps(self, hidden: Tensor, answer: Sequence[int]) -> Tensor:
        """Like `score`, but token by token on a copy of the KV, so that the method can run."""
        copy = SequenceKV(self._model, self._with_room(self.kv), self._length, self._states)
        copy.decode_recomputer = self.decode_recomputer and replace(self.decode_recomputer)
        later = (copy.advance(token, position) for position, token in enumerate(answer[:-1], self._length))
        return torch.stack(list(map(self._model.next_logits, (hidden, *later)))).log_softmax(-1).cpu()

    def swap_out(self, folder: Path) -> bool:
        """Move the KV to an anonymous temporary file. Return False if it has to stay in memory."""
        if isinstance(self._kv, KV):
            try:
                file = TemporaryFile(dir=folder)  # noqa: SIM115 (it is closed when it is read, or dropped)
                torch.save([half.clone() for half in self._kv.rows(slice(self._length))], file)
                file.flush()
            except (OSError, RuntimeError) as error:
                log.warning("A long answer keeps its place, since its KV cannot be put aside: %s", error)
                return False
            self._kv = file
        return True

    @torch.inference_mode()
    def _with_room(self, old: KV) -> KV:
        room = max(self._length - self._prompt_tokens, SPARE_TOKENS)
        kv = self._model.kv_spec.pool(self._length + room, self._model.device)
        kv.write(torch.arange(self._length, device=self._model.device), old.rows(slice(self._length)))
        return kv
