"""In SGLang's HTTP server, with $QCFUSE_FIND: giving its own requests a job if they hold known passages."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from qcfuse.config import DEFAULT_TENANT
from qcfuse.engines.base import Prefill, Recipe, Request, Sampling, precautions, tuning
from qcfuse.engines.ratio import served_ratio
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.audits import Audits, number
from qcfuse.engines.sglang.endpoint import endpoint_of
from qcfuse.engines.sglang.internals import TokenizedGenerateReqInput
from qcfuse.engines.sglang.observer import Watched
from qcfuse.engines.sglang.routers import salt_was_dropped
from qcfuse.engines.sglang.store import open_store
from qcfuse.engines.sglang.support import why_unfused
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder
from qcfuse.hashing import digest
from qcfuse.methods.registry import resolve_method
from qcfuse.models.profile import load_profile, warn_if_uncalibrated
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Prompt
from qcfuse.query import Options
from qcfuse.store.forgetting import Forgetter
from qcfuse.store.janitor import Janitor

log = logging.getLogger(__name__)

_ATTRIBUTE = "qcfuse_finding"
# A request that sets any of these needs every row of its prompt, or has more to it than its tokens.
_NOT_FOR_FUSION = (
    *("input_embeds", "mm_inputs", "positional_embed_overrides", "session_id", "session_params"),
    *("return_hidden_states", "return_routed_experts", "return_indexer_topk"),
    *("multi_item_delimiter_indices", "token_indices_to_pool", "decision_layout"),
)


def _can_fuse(request: Any) -> bool:
    if not isinstance(request, TokenizedGenerateReqInput):
        return False
    scores_prompt = request.return_logprob and request.logprob_start_len not in (None, -1)
    # Several samples share one exact prefill through the radix cache.
    params = request.sampling_params
    one_answer = params.n == 1 and params.max_new_tokens != 0 and (params.beam_width or 1) == 1
    unset = all(getattr(request, name) is None or getattr(request, name) is False for name in _NOT_FOR_FUSION)
    return one_answer and unset and not scores_prompt and request.bidir_prefix_len in (None, -1)


class Finding:
    def __init__(self, manager: Any) -> None:
        arguments = manager.server_args
        spec = ModelSpec.find(arguments.model_path, arguments.revision, arguments.download_dir)
        folder, self._prompts = open_store(spec.name), PromptBuilder(spec)
        self._ratio, self._endpoint = number("QCFUSE_RATIO", None), endpoint_of(manager)
        if (selector := resolve_method(os.environ.get("QCFUSE_METHOD", Options.method))) is None:
            raise RequestError("$QCFUSE_METHOD is 'full', which uses no cached passages.")
        self._selector, self._profile = selector, load_profile(folder, spec)
        warn_if_uncalibrated(folder, spec, self._profile)
        self._forgetter = Forgetter(folder, self._endpoint.forget_from_thread)
        self._era = partial(self._forgetter.era, DEFAULT_TENANT)
        usual = self._served_ratio(self._ratio, None)
        self._audits = Audits(self._endpoint, usual, self._served_ratio(0.0, self._highest_floor), self._era)
        self._endpoint.metrics.ratio.set(usual)
        self.finder = Finder(folder, self._prompts, self._forgetter)
        self.is_on = not why_unfused(arguments)
        """If not, the scheduler's log has said why. What was learned still expires."""
        Janitor(folder, self.sweep).start()

    @property
    def _highest_floor(self) -> float:
        return 1.0 if self._ratio is None else self._ratio

    def _served_ratio(self, ratio: float | None, steered_from: float | None) -> float:
        """Of a long context."""
        fields = tuning(self._profile, self._selector, ratio, steered_from)
        return served_ratio(fields["ratio"], fields["floors"], math.inf, corrected=bool(fields["correction"]))

    def sweep(self) -> None:
        self._forgetter.expire()
        self._forgetter.catalogue.release(self._forgetter.forget)
        self._forgetter.follow()
        self.finder.sweep()

    def request(self, tokenized: Any, adapter: str) -> Request | None:
        # SGLang keeps callers apart by either field.
        salt, extra = tokenized.cache_salt, tokenized.extra_key
        salt = repr((salt, extra)) if extra else salt or ""
        recipe = replace(Recipe.of(self._selector, self._prompts, DEFAULT_TENANT, salt), adapter=adapter)
        later = partial(self._endpoint.backlog.add, recipe=recipe)
        era, learns = self._era(), not salt_was_dropped()
        prompt = Prompt(tuple(tokenized.input_ids))
        prompt = self.finder.find(prompt, DEFAULT_TENANT, salt, later, wait=False, learns=learns)
        if not prompt.spans:
            return None
        controller = self._audits.auditor.controller
        ratio, steered_from = (controller.ratio, self._highest_floor) if controller else (self._ratio, None)
        limits = precautions(prompt, self._selector, ratio, self._prompts.speller, steered=bool(controller))
        limits["lineage"] = digest(limits["lineage"], era) if limits["lineage"] and learns else ""
        return Request(
            prompt=prompt,
            selector=self._selector,
            **tuning(self._profile, self._selector, ratio, steered_from),
            **limits,
            era=era,
            recipe=recipe,
            on_miss="background",
            sampling=Sampling(max_tokens=1),  # Not used: SGLang samples by the request's own parameters.
        )

    def watch(self, request: Request, tokenized: Any) -> Watched:
        endpoint, auditor = self._endpoint, self._audits.auditor
        keys = {name: getattr(tokenized, name) for name in ("cache_salt", "extra_key", "routed_dp_rank")}

        def on_report(report: wire.Report) -> None:
            self.is_on &= not report.off
            endpoint.queue_misses(request, report)

        def on_answer(prefill: Prefill, answer: Sequence[int]) -> None:
            if prefill.ratio is not None:
                endpoint.metrics.ratio.set(prefill.ratio)
            compare = partial(self._audits.compare, keys)
            auditor.offer(request, prefill, answer, compare, steered=auditor.controller is not None)

        return Watched(request, endpoint.metrics, on_report, on_answer)


def attach_job(manager: Any, asked: Any, tokenized: Any) -> None:
    """Whatever goes wrong here, the request runs as it would without us."""
    try:
        if not hasattr(manager, _ATTRIBUTE):
            setattr(manager, _ATTRIBUTE, None)  # If it cannot start, that is said once.
            setattr(manager, _ATTRIBUTE, Finding(manager))
        finding = getattr(manager, _ATTRIBUTE)
        if not (finding and finding.is_on and _can_fuse(tokenized)):
            return
        if request := finding.request(tokenized, asked.lora_path or ""):
            params, job = tokenized.sampling_params, wire.Generate(request=request)
            params.custom_params = {**(params.custom_params or {}), **wire.as_parameters(job)}
            asked.qcfuse_watched = finding.watch(request, tokenized)
    except Exception as error:
        log.error("QCFuse finds no passages: %r", error)
