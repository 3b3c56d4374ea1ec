"""The steps of a calibration, in order."""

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

from qcfuse.calibration.data import contexts, make_up, pooled
from qcfuse.calibration.fit import LOOKING, fit
from qcfuse.config import DEFAULT_METHOD, DEFAULT_RATIO
from qcfuse.engines.base import Engine
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.example import Example
from qcfuse.fusion.attention import attention
from qcfuse.fusion.correction import file_name, fitted_for, serialise
from qcfuse.fusion.interface import KV
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.probe import attention_received
from qcfuse.fusion.select import Scored
from qcfuse.model_profile import Fitted, ModelProfile
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.request import Request
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Source
from qcfuse.utils.hashing import digest
from qcfuse.utils.terminal import notice, track
from qcfuse_kernels import RowLayout

log = logging.getLogger(__name__)


# What calibration asks of whoever puts its questions to the model, and scores the answers.

Line = dict[str, Any]
"""One method's figures over the questions, as `qcfuse eval` reports them."""


class Evaluator(Protocol):
    def request(self, profile: ModelProfile, example: Example, method: Selector, *, short: bool) -> Request:
        """At ratio 1, with the example's answer as `scored`."""

    def answer(self, example: Example) -> str:
        """The start of full prefill's."""

    def compare(
        self, profile: ModelProfile, examples: Sequence[Example], methods: Sequence[tuple[str, float]]
    ) -> list[Line]:
        """Full prefill's line, and then that of each method at its ratio."""


# Finding a model's critical layer.

PROFILED_RATIO = 0.2
_SHORTLIST = 3


def _answer_attention(scored: Scored, answer: Sequence[int]) -> Tensor:
    """[tokens]: where a full prefill looks while it gives `answer`, in the upper half of the layers.

    The lower half is left out because it looks mostly at attention sinks, whatever the question.
    """
    model, prompt, context = scored.prompt.model, scored.prompt.tokens, scored.context
    tokens = torch.cat([prompt, torch.tensor(answer[:-1], dtype=prompt.dtype)])
    everything = torch.arange(len(tokens))
    layout = RowLayout([everything], [everything.to(model.device)])
    received = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        if layer >= context.layers // 2:
            received.append(
                attention_received(
                    queries[len(prompt) - 1 :],
                    model.attention_options[layer].expand(fresh).keys,
                    model.scale,
                    causal=True,
                    window=model.windows[layer],
                )
            )
        return attention(model, layer, queries, KV(*(half.contiguous() for half in fresh)), layout)

    model.run(tokens.to(model.device), layout.positions, attend)
    return torch.stack(received).mean(0).cpu()[context.positions]


@torch.inference_mode()
def layer_shares(engine: Engine, requests: Sequence[Request]) -> list[float]:
    """For each layer, the share of the answer's attention that lies on what a probe there would pick."""
    shares = []
    for request in track(requests, "Profiling the layers", enabled=True):
        scored = engine.inspect(request)
        wanted = _answer_attention(scored, request.scored)
        seen = scored.context.attention(range(scored.context.layers))
        picked = seen.topk(max(1, round(PROFILED_RATIO * len(wanted)))).indices
        shares.append(wanted[picked].sum(1) / wanted.sum())
    return torch.stack(shares).mean(0).tolist()


def shortlist(shares: Sequence[float]) -> list[int]:
    """The layers with the largest shares. A deep one would slow the probe."""
    allowed = range(min(len(shares), len(shares) * 3 // 4 + 1))
    return sorted(allowed, key=shares.__getitem__, reverse=True)[:_SHORTLIST]


# The steps of a calibration, in order.


_FITTED_TOKENS = (700, 1100, 1500, 500, 900, 1300, 700, 3000)
_SHORT_ANSWERS = (True, False, True, False, True)
"""For each of the questions that are asked of one prompt's passages."""
_POOLED_TOKENS = (0,) * 7 + (4500,)
"""Most real questions keep their own passages. A ranker that saw no long prompt chooses badly in one."""
_CHECKED_TOKENS = (1300,)
"""A shorter context gets more than the default ratio, so it would choose one that is too high."""
_ORDERS = 3
"""The passages of a check serve this many questions, each in another order, and are encoded only once."""
_UNCORRECTED = f"{DEFAULT_METHOD}:corrected=false"
_MIN_GAIN = 0.05


@dataclass
class Calibrator:
    """Each step changes `profile`, and saves none of it."""

    engine: EmbeddedEngine
    prompts: PromptBuilder
    folder: StoreFolder
    evaluator: Evaluator
    profile: ModelProfile
    corrections: dict[str, Fitted] = field(default_factory=dict)
    """The candidates."""

    def questions(self, passages: Sequence[Source], count: int) -> list[Example]:
        draw, shared = random.Random(0), self._contexts(passages, _CHECKED_TOKENS, ceil(count / _ORDERS))
        orders = [draw.sample(context, len(context)) for context in islice(cycle(shared), count)]
        return [make_up(order, draw, short=True) for order in orders]

    def answered(self, examples: Sequence[Example]) -> list[Example]:
        """With the start of full prefill's answer as the right one. A made-up one would score next to 0."""
        asked = track(examples, "Answering", enabled=True)
        return [replace(example, answers=(self.evaluator.answer(example) or ".",)) for example in asked]

    def profile_layers(self, examples: Sequence[Example]) -> list[float]:
        requests = [
            self.evaluator.request(self.profile, example, LOOKING, short=False) for example in examples
        ]
        return layer_shares(self.engine, requests)

    def choose_layer(self, examples: Sequence[Example], shares: Sequence[float]) -> None:
        """Of the layers with the largest shares, the one with the least KL."""
        best = shortlist(shares)
        _, *lines = self._lines(
            examples, [(f"{DEFAULT_METHOD}:critical_layers={n}", PROFILED_RATIO) for n in best]
        )
        layer = min(zip((line["kl"].value for line in lines), best, strict=True))[1]
        self.profile = replace(self.profile, critical_layers=(layer,))

    def fit(self, passages: Sequence[Source], prompts: int, real: Sequence[Example] = ()) -> None:
        """On so many prompts of these passages, with made-up questions, and on the `real` questions."""
        draw, request = random.Random(0), partial(self.evaluator.request, self.profile, method=LOOKING)
        groups = [
            [request(make_up(context, draw, short=short), short=short) for short in _SHORT_ANSWERS]
            for context in self._contexts(passages, _FITTED_TOKENS, prompts)
        ]
        groups += [
            [request(example, short=short) for example in group for short in (True, False)]
            for group in pooled(real, self._fitting(_POOLED_TOKENS), self._count)
        ]
        identity = fitted_for(self.engine.chunks.fingerprint, self.prompts.primer(None))
        content = serialise(fit(self.engine, groups), identity)
        if self.profile.correction:
            self.corrections["earlier"] = self.profile.correction
        fitted = self.corrections["new"] = Fitted(digest(content), DEFAULT_RATIO)
        self.folder.write(self.folder.path / file_name(fitted.name), content)

    def keep_the_best(self, examples: Sequence[Example]) -> dict[str, float]:
        """Of the new correction, the earlier one and none. Returns the typical KL with each."""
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
        self, examples: Sequence[Example], ratios: Sequence[float], allows: Callable[[Line], bool]
    ) -> tuple[float, list[Line]]:
        """The lowest of `ratios` whose loss is allowed, or else 1, and the lines of all up to it."""
        profile, lines, tried = self.profile, list[Line](), []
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

    def _lines(self, examples: Sequence[Example], methods: Sequence[tuple[str, float]]) -> list[Line]:
        return self.evaluator.compare(self.profile, examples, methods)

    def _contexts(self, passages: Sequence[Source], lengths: Sequence[int], count: int) -> list[list[Source]]:
        return contexts(passages, list(islice(self._fitting(lengths), count)), self._count)

    def _fitting(self, lengths: Sequence[int]) -> Iterator[int]:
        return cycle(min(length, self.engine.window.tokens // 2) for length in lengths)

    def _count(self, text: str) -> int:
        return len(self.prompts.text_tokens(text))
