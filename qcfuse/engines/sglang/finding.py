"""In SGLang's HTTP server, with $QCFUSE_FIND: giving its own requests a job if they hold known passages."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from qcfuse.config import DEFAULT_METHOD, DEFAULT_TENANT
from qcfuse.correction.profile import Profile, load_profile, warn_if_uncalibrated
from qcfuse.engines.base import Prefill
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.audits import Audits, controller_from_environment, number
from qcfuse.engines.sglang.endpoint import Endpoint, endpoint_of
from qcfuse.engines.sglang.internals import TokenizedGenerateReqInput
from qcfuse.engines.sglang.observer import Watched
from qcfuse.engines.sglang.routers import salt_was_dropped
from qcfuse.engines.sglang.store import open_store
from qcfuse.engines.sglang.support import why_unfused
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder
from qcfuse.fusion.selector import Selector
from qcfuse.hashing import digest
from qcfuse.methods.registry import resolve_method
from qcfuse.models.spec import ModelSpec
from qcfuse.monitoring.rollout import Rollout
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Ratio, Recipe, Request, decide
from qcfuse.store.forgetting import Forgetter
from qcfuse.store.janitor import Janitor
from qcfuse.store.passages.index import era_after

log = logging.getLogger(__name__)

_ATTRIBUTE = "qcfuse_finding"
_AFTER_AN_ANSWER_S = 0.01
_FIRST_ERA = era_after(0, DEFAULT_TENANT)
# A request that sets any of these needs every row of its prompt, or has more to it than its tokens.
_NOT_FOR_FUSION = (
    *("input_embeds", "mm_inputs", "positional_embed_overrides", "session_id", "session_params"),
    *("return_hidden_states", "return_routed_experts", "return_indexer_topk"),
    *("multi_item_delimiter_indices", "token_indices_to_pool", "decision_layout"),
)


def _can_fuse(request: Any) -> bool:
    scores_prompt = request.return_logprob and request.logprob_start_len not in (None, -1)
    # Several samples share one exact prefill through the radix cache.
    params = request.sampling_params
    one_answer = params.n == 1 and params.max_new_tokens != 0 and (params.beam_width or 1) == 1
    unset = all(getattr(request, name) is None or getattr(request, name) is False for name in _NOT_FOR_FUSION)
    return one_answer and unset and not scores_prompt and request.bidir_prefix_len in (None, -1)


@dataclass
class Finding:
    endpoint: Endpoint
    prompts: PromptBuilder
    profile: Profile
    selector: Selector
    ratio: float | None
    forgetter: Forgetter
    finder: Finder
    audits: Audits
    rollout: Rollout
    is_on: bool
    """If not, the scheduler's log has said why. What was learned still expires."""

    @classmethod
    def start(cls, manager: Any) -> "Finding":
        arguments, endpoint, ratio = manager.server_args, endpoint_of(manager), number("QCFUSE_RATIO", None)
        spec = ModelSpec.find(arguments.model_path, arguments.revision, arguments.download_dir)
        folder, prompts = open_store(spec.name), PromptBuilder(spec)
        if (selector := resolve_method(os.environ.get("QCFUSE_METHOD", DEFAULT_METHOD))) is None:
            raise RequestError("$QCFUSE_METHOD is 'full', which uses no cached passages.")
        warn_if_uncalibrated(folder, spec, profile := load_profile(folder, spec))
        usual, least = (
            Ratio.of(profile, selector, *given).served(
                math.inf, corrected=bool(profile.correction_for(selector))
            )
            for given in ((ratio, None), (0.0, 1.0 if ratio is None else ratio))
        )
        endpoint.metrics.ratio.set(usual)
        forgetter = Forgetter(folder, endpoint.forget_from_thread)
        controller = controller_from_environment(usual, least)
        audits = Audits(endpoint, controller, partial(forgetter.era, DEFAULT_TENANT))
        finder, is_on = Finder(folder, prompts, forgetter), not why_unfused(arguments)
        rollout = Rollout(folder, shadows=audits.shadow > 0)
        finding = cls(endpoint, prompts, profile, selector, ratio, forgetter, finder, audits, rollout, is_on)
        Janitor(folder.settings.learned_ttl, finding.sweep, forgetter.scrub).start()
        return finding

    def sweep(self) -> None:
        self.forgetter.expire()
        self.forgetter.follow()
        self.finder.sweep()

    def enter_era(self, tokenized: Any) -> tuple[str, str]:
        """Keep a request, fused or not, from all that the radix cache got before the last removal.

        Returns its caller's salt, and the era. Until something is removed, its keys stay as they came.
        """
        # SGLang keeps callers apart by either field.
        salt, extra = tokenized.cache_salt, tokenized.extra_key
        self.forgetter.catch_up()
        if (era := self.forgetter.era(DEFAULT_TENANT)) != _FIRST_ERA:
            tokenized.cache_salt = digest(salt or "", era)
        return repr((salt, extra)) if extra else salt or "", era

    def request(self, tokenized: Any, salt: str, era: str, adapter: str) -> Request:
        """Its sampling is not used: SGLang samples by its own request's parameters."""
        recipe = replace(Recipe.of(self.selector, self.prompts, DEFAULT_TENANT, salt), adapter=adapter)
        later = partial(self.endpoint.backlog.add, recipe=recipe)
        prompt = Prompt(tuple(tokenized.input_ids))
        learns = not salt_was_dropped() and era == self.forgetter.era(DEFAULT_TENANT)
        prompt = self.finder.find(prompt, DEFAULT_TENANT, salt, later, wait=False, learns=learns)
        asyncio.get_running_loop().call_soon(self.finder.learn)  # Once the request is on its way.
        ratio, steered_from = self.ratio, None
        if controller := self.audits.auditor.controller:
            ratio, steered_from = controller.ratio, 1.0 if ratio is None else ratio
        request = Request(prompt=prompt, recipe=recipe, on_miss="background", era=era)
        request = decide(request, self.selector, self.profile, self.prompts.speller, ratio, steered_from)
        return request if learns else replace(request, lineage="")

    def watch(self, request: Request, tokenized: Any) -> Watched:
        endpoint, auditor = self.endpoint, self.audits.auditor
        keys = {name: getattr(tokenized, name) for name in ("cache_salt", "extra_key", "routed_dp_rank")}

        def on_report(report: wire.Report) -> None:
            self.is_on &= not report.off
            endpoint.queue_misses(request, report)

        def on_answer(prefill: Prefill, answer: Sequence[int]) -> None:
            if prefill.ratio is not None:
                endpoint.metrics.ratio.set(prefill.ratio)
            compare = partial(self.audits.compare, keys)
            auditor.offer(request, prefill, answer, compare, steered=auditor.controller is not None)

        return Watched(request, endpoint.metrics, on_report, on_answer, "fused")

    def watch_exact(self, request: Callable[[], Request]) -> Watched:
        """The `request` is made only once its caller has the answer, so that finding delays no token."""
        audits, context = self.audits, copy_context()

        def learn(answer: Sequence[int]) -> None:
            try:
                learned = request()
                if self.rollout.shadows:
                    audits.auditor.shadow(learned, answer, audits.rehearse, partial(audits.compare, {}))
            except Exception as error:  # Nobody waits for this.
                log.error("QCFuse learned nothing from a request: %r", error)

        def on_answer(answer: Sequence[int]) -> None:
            asyncio.get_running_loop().call_later(_AFTER_AN_ANSWER_S, learn, answer, context=context)

        return Watched(None, self.endpoint.metrics, lambda _: None, side="exact", on_exact_answer=on_answer)


def attach_job(manager: Any, asked: Any, tokenized: Any, *, opted_out: bool) -> None:
    """Whatever goes wrong here, the request runs as it would without us."""
    try:
        if not hasattr(manager, _ATTRIBUTE):
            setattr(manager, _ATTRIBUTE, None)  # If it cannot start, that is said once.
            setattr(manager, _ATTRIBUTE, Finding.start(manager))
        finding = getattr(manager, _ATTRIBUTE)
        if not (finding and isinstance(tokenized, TokenizedGenerateReqInput)):
            return
        salt, era = finding.enter_era(tokenized)
        is_health_check = str(asked.rid).startswith("HEALTH_CHECK")
        if opted_out or is_health_check or not (finding.is_on and _can_fuse(tokenized)):
            return
        side = finding.rollout.side(lambda: digest(salt, finding.finder.opening(tokenized.input_ids)))
        if side is None:
            return
        request = partial(finding.request, tokenized, salt, era, asked.lora_path or "")
        if side == "exact":
            asked.qcfuse_watched = finding.watch_exact(request)
            return
        if (fused := request()).prompt.spans:
            params, job = tokenized.sampling_params, wire.Generate(request=fused)
            params.custom_params = {**(params.custom_params or {}), **wire.as_parameters(job)}
        asked.qcfuse_watched = finding.watch(fused, tokenized)
    except Exception as error:
        log.error("QCFuse finds no passages: %r", error)
