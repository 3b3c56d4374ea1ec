"""The steps of `qcfuse calibrate`: choose the critical layer, fit a correction, and choose the ratio."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from math import ceil
from typing import Any, Protocol

import torch
from torch import Tensor

from qcfuse.calibration.data import contexts, make_up_example, pool_passages
from qcfuse.calibration.fit import CALIBRATION_METHOD, fit
from qcfuse.config import DEFAULT_METHOD, DEFAULT_RATIO
from qcfuse.engines.base import Engine
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.example import Example
from qcfuse.fusion.attention import attention
from qcfuse.fusion.correction import correction_file_name, correction_identity, serialise
from qcfuse.fusion.interface import KV
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.probe import attention_received
from qcfuse.fusion.select import ScoredPrompt
from qcfuse.model_profile import FittedCorrection, ModelProfile
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.request import Request
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Source
from qcfuse.utils.hashing import digest
from qcfuse.utils.terminal import notice, track
from qcfuse_kernels import RowLayout

log = logging.getLogger(__name__)


PROFILED_RATIO = 0.2
_SHORTLIST = 3
_FITTED_TOKENS = (700, 1100, 1500, 500, 900, 1300, 700, 3000)
_SHORT_ANSWERS = (True, False, True, False, True)
"""For each question that is asked about a context during fitting: whether its answer is short."""
_POOLED_TOKENS = (0,) * 7 + (4500,)
"""Context lengths for real questions, where 0 adds no passages. A ranker needs to see some long prompts."""
_CHECKED_TOKENS = (1300,)
"""The context length for checks. A short context gets more than the default ratio, which would skew them."""
_ORDERS = 3
"""Each context of a check serves this many questions, in different orders, and is encoded only once."""
_UNCORRECTED = f"{DEFAULT_METHOD}:corrected=false"
_MIN_GAIN = 0.05

MethodResults = dict[str, Any]
"""One method's figures over the questions, as `qcfuse eval` reports them."""


class Evaluator(Protocol):
    """What calibration needs from the evaluation code, which runs questions and scores the answers."""

    def request(self, profile: ModelProfile, example: Example, method: Selector, *, short: bool) -> Request:
        """Build the example's request at ratio 1, with its answer as the `scored` tokens."""

    def answer(self, example: Example) -> str:
        """The start of the answer that a full prefill gives."""

    def compare(
        self, profile: ModelProfile, examples: Sequence[Example], methods: Sequence[tuple[str, float]]
    ) -> list[MethodResults]:
        """Evaluate the examples. Returns full prefill's line, and then each method's at its ratio."""


def _answer_attention(scored: ScoredPrompt, answer: Sequence[int]) -> Tensor:
    """[tokens]: a full prefill's attention while it gives `answer`, over the upper half of the layers.

    The lower half is left out because it attends mostly to attention sinks, whatever the question.
    """
    model, prompt, context = scored.prompt.model, scored.prompt.tokens, scored.context
    tokens = torch.cat([prompt, torch.tensor(answer[:-1], dtype=prompt.dtype)])
    everything = torch.arange(len(tokens))
    layout = RowLayout([everything], [everything.to(model.device)])
    received = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        if layer >= context.layers // 2:
            rows, window = queries[len(prompt) - 1 :], model.windows[layer]
            keys = model.attention_options[layer].expand(fresh).keys
            received.append(attention_received(rows, keys, model.scale, causal=True, window=window))
        return attention(model, layer, queries, KV(*(half.contiguous() for half in fresh)), layout)

    model.run(tokens.to(model.device), layout.positions, attend)
    return torch.stack(received).mean(0).cpu()[context.positions]


@torch.inference_mode()
def layer_shares(engine: Engine, requests: Sequence[Request]) -> list[float]:
    """For each layer, the share of the answer's attention that falls on what a probe there would pick."""
    shares = []
    for request in track(requests, "Profiling the layers", enabled=True):
        scored = engine.inspect(request)
        answer_attention = _answer_attention(scored, request.scored)
        probe_attention = scored.context.attention(range(scored.context.layers))
        picked = probe_attention.topk(max(1, round(PROFILED_RATIO * len(answer_attention)))).indices
        shares.append(answer_attention[picked].sum(1) / answer_attention.sum())
    return torch.stack(shares).mean(0).tolist()


def shortlist(shares: Sequence[float]) -> list[int]:
    """The layers with the largest shares, leaving out the deepest quarter, which would slow the probe."""
    allowed = range(min(len(shares), len(shares) * 3 // 4 + 1))
    return sorted(allowed, key=shares.__getitem__, reverse=True)[:_SHORTLIST]


@dataclass
class Calibrator:
    """Runs the steps of one calibration. They update `profile`, and the caller saves it."""

    engine: EmbeddedEngine
    prompts: PromptBuilder
    folder: StoreFolder
    evaluator: Evaluator
    profile: ModelProfile
    corrections: dict[str, FittedCorrection] = field(default_factory=dict)
    """The candidates for `keep_best_correction`, by label."""

    def questions(self, passages: Sequence[Source], count: int) -> list[Example]:
        """Make up `count` questions about the passages, to check settings on."""
        rng, shared = random.Random(0), self._contexts(passages, _CHECKED_TOKENS, ceil(count / _ORDERS))
        orders = [rng.sample(context, len(context)) for context in islice(cycle(shared), count)]
        return [make_up_example(order, rng, short=True) for order in orders]

    def answered(self, examples: Sequence[Example]) -> list[Example]:
        """Make the start of full prefill's answer the reference. A made-up answer would score almost 0."""
        asked = track(examples, "Answering", enabled=True)
        return [replace(example, answers=(self.evaluator.answer(example) or ".",)) for example in asked]

    def profile_layers(self, examples: Sequence[Example]) -> list[float]:
        requests = [
            self.evaluator.request(self.profile, example, CALIBRATION_METHOD, short=False)
            for example in examples
        ]
        return layer_shares(self.engine, requests)

    def choose_layer(self, examples: Sequence[Example], shares: Sequence[float]) -> None:
        """Set the critical layer to the shortlisted one with the lowest KL divergence."""
        best = shortlist(shares)
        _, *lines = self._lines(
            examples, [(f"{DEFAULT_METHOD}:critical_layers={n}", PROFILED_RATIO) for n in best]
        )
        layer = min(zip((line["kl"].value for line in lines), best, strict=True))[1]
        self.profile = replace(self.profile, critical_layers=(layer,))

    def fit(self, passages: Sequence[Source], prompts: int, real: Sequence[Example] = ()) -> None:
        """Fit and write a correction, on `prompts` contexts with made-up questions and on `real` ones."""
        rng, request = (
            random.Random(0),
            partial(self.evaluator.request, self.profile, method=CALIBRATION_METHOD),
        )
        groups = [
            [request(make_up_example(context, rng, short=short), short=short) for short in _SHORT_ANSWERS]
            for context in self._contexts(passages, _FITTED_TOKENS, prompts)
        ]
        groups += [
            [request(example, short=short) for example in group for short in (True, False)]
            for group in pool_passages(real, self._capped_lengths(_POOLED_TOKENS), self._count_tokens)
        ]
        identity = correction_identity(self.engine.chunks.fingerprint, self.prompts.primer(None))
        content = serialise(fit(self.engine, groups), identity)
        if self.profile.correction:
            self.corrections["earlier"] = self.profile.correction
        fitted = self.corrections["new"] = FittedCorrection(digest(content), DEFAULT_RATIO)
        self.folder.write(self.folder.path / correction_file_name(fitted.name), content)

    def keep_best_correction(self, examples: Sequence[Example]) -> dict[str, float]:
        """Keep the new correction, the earlier one or none, whichever is best. Returns each one's KL."""
        candidates, divergences = {"none": None, **self.corrections}, {}
        for label, correction in candidates.items():
            self.profile = replace(self.profile, correction=correction)
            method = DEFAULT_METHOD if correction else _UNCORRECTED
            divergences[label] = self._lines(examples, [(method, DEFAULT_RATIO)])[1]["typical_kl"]
        best = min(candidates, key=divergences.__getitem__)
        if divergences[best] > (1 - _MIN_GAIN) * divergences["none"]:
            best = "none"
        if best != "new":
            notice(f"The new correction is not kept: on the text that was held out, {best} did as well.")
        self.profile = replace(self.profile, correction=candidates[best])
        return divergences

    def choose_ratio(
        self, examples: Sequence[Example], ratios: Sequence[float], allows: Callable[[MethodResults], bool]
    ) -> tuple[float, list[MethodResults]]:
        """Set the lowest of `ratios` whose loss is allowed, or else 1. Returns it, and the lines up to it."""
        profile, lines, tried = self.profile, list[MethodResults](), []
        for ratio in sorted(set(ratios)):
            tried.append((DEFAULT_METHOD if profile.correction else _UNCORRECTED, ratio))
            if allows((lines := self._lines(examples, tried))[-1]):
                break
        else:
            log.warning("None of the ratios tried is within the tolerance, so the ratio is 1.")
            ratio = 1.0
        fitted = profile.correction and replace(profile.correction, ratio=ratio)
        self.profile = replace(
            profile, ratio=max(ratio, DEFAULT_RATIO) if fitted else ratio, correction=fitted
        )
        return ratio, lines

    def _lines(
        self, examples: Sequence[Example], methods: Sequence[tuple[str, float]]
    ) -> list[MethodResults]:
        return self.evaluator.compare(self.profile, examples, methods)

    def _contexts(self, passages: Sequence[Source], lengths: Sequence[int], count: int) -> list[list[Source]]:
        return contexts(passages, list(islice(self._capped_lengths(lengths), count)), self._count_tokens)

    def _capped_lengths(self, lengths: Sequence[int]) -> Iterator[int]:
        return cycle(min(length, self.engine.window.tokens // 2) for length in lengths)

    def _count_tokens(self, text: str) -> int:
        return len(self.prompts.text_tokens(text))
