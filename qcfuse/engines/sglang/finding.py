"""Find mode in SGLang's HTTP server ($QCFUSE_FIND): fusing and auditing requests to SGLang's own routes."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

from torch import Tensor

from qcfuse.config import DEFAULT_METHOD, DEFAULT_TENANT, check_number
from qcfuse.engines.sglang import protocol
from qcfuse.engines.sglang.endpoint import Endpoint, endpoint_of
from qcfuse.engines.sglang.internals import TokenizedGenerateReqInput
from qcfuse.engines.sglang.observer import ObservedRequest
from qcfuse.engines.sglang.support import open_store, salt_was_dropped, why_unfused
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.registry import resolve_method
from qcfuse.model_profile import ModelProfile, load_profile, warn_if_uncalibrated
from qcfuse.models.spec import ModelSpec
from qcfuse.monitoring.audits import (
    Auditor,
    Comparison,
    ShadowPrefill,
    as_full_prefill,
    compare,
    require_fused,
)
from qcfuse.monitoring.controller import RatioController, Target
from qcfuse.monitoring.rollout import Rollout
from qcfuse.outputs import PrefillInfo
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import EncodeParams, Ratio, Request, plan_fusion
from qcfuse.store.janitor import Janitor
from qcfuse.store.passage_index import epoch_after
from qcfuse.store.removal import PassageRemover
from qcfuse.utils.fair_queue import make_audit_queue
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)

_ATTRIBUTE = "qcfuse_finding"
_LEARN_DELAY_S = 0.01
_FIRST_EPOCH = epoch_after(0, DEFAULT_TENANT)
# A request that sets any of these needs every row of its prompt, or has inputs besides its tokens.
_NOT_FOR_FUSION = (
    *("input_embeds", "mm_inputs", "positional_embed_overrides", "session_id", "session_params"),
    *("return_hidden_states", "return_routed_experts", "return_indexer_topk"),
    *("multi_item_delimiter_indices", "token_indices_to_pool", "decision_layout"),
)


def env_number(variable: str, default: float | None, low: float = 0, high: float = 1) -> Any:
    """Read a number between `low` and `high` from an environment variable."""
    if not (text := os.environ.get(variable)):
        return default
    try:
        value = float(text)
    except ValueError:
        raise RequestError(f"${variable} is {text!r}, which is not a number.") from None
    check_number(value, f"${variable}", low, high)
    return value


def controller_from_environment(ratio: float, min_ratio: float) -> RatioController | None:
    """Return a controller that steers the ratio from `ratio` on, if $QCFUSE_AUDIT_TOLERANCE is set."""
    if not (tolerance := env_number("QCFUSE_AUDIT_TOLERANCE", None, 1e-6, 1e6)):
        return None
    if not env_number("QCFUSE_AUDIT_RATE", 0.0):
        raise RequestError("$QCFUSE_AUDIT_TOLERANCE needs audits. Set $QCFUSE_AUDIT_RATE too.")
    low = max(env_number("QCFUSE_MIN_RATIO", 0.05), min_ratio)
    return RatioController(ratio, Target(tolerance, low, max(low, env_number("QCFUSE_MAX_RATIO", 0.8))))


class SGLangAudits:
    """Runs audits and shadow prefills on SGLang. Each is dropped if its cache epoch has ended."""

    def __init__(
        self, endpoint: Endpoint, controller: RatioController | None, epoch: Callable[[], str]
    ) -> None:
        """`epoch` returns the store's current cache epoch."""
        self.shadow: float = env_number("QCFUSE_SHADOW", 0.0)
        self.auditor = Auditor(
            endpoint.metrics, self.shadow or env_number("QCFUSE_AUDIT_RATE", 0.0), controller
        )
        self._endpoint, self._epoch, self._last_busy = endpoint, epoch, 0.0
        self._turns = make_audit_queue(self._idle_for)

    async def compare(self, keys: dict[str, Any], request: Request) -> Comparison | None:
        """Score a request fused and in full. `keys` let the fused run hit the prefix that the request had."""
        self._last_busy = monotonic()
        fused, full = await self._score(request, keys), await self._score(as_full_prefill(request), {})
        return None if fused is None or full is None else await asyncio.to_thread(compare, full, fused)

    async def shadow_prefill(self, request: Request) -> ShadowPrefill | None:
        """Run and time a shadow prefill."""
        self._last_busy = monotonic()
        async with self._turns.step(""):
            if self._epoch() != request.epoch:
                return None
            started = monotonic()
            first, *_ = [frame async for frame in self._endpoint.run(protocol.Generate(request=request))]
        assert first.report and first.report.prefill
        return ShadowPrefill(first.report.prefill, monotonic() - started)

    async def _score(self, request: Request, keys: dict[str, Any]) -> Tensor | None:
        async with self._turns.step(""):
            if self._epoch() != request.epoch:
                return None
            job = protocol.Generate(request=request, likeliest=protocol.AUDITED_LIKELIEST)
            prefill, logprobs = [frame async for frame in self._endpoint.run(job, **keys)][-1].scores(request)
        require_fused(request, prefill)
        return logprobs

    def _idle_for(self, seconds: float) -> bool:
        if self._endpoint.is_busy():
            self._last_busy = monotonic()
        return monotonic() - self._last_busy >= seconds


def _can_fuse(request: Any) -> bool:
    scores_prompt = request.return_logprob and request.logprob_start_len not in (None, -1)
    # Several samples share one exact prefill through the radix cache.
    params = request.sampling_params
    one_answer = params.n == 1 and params.max_new_tokens != 0 and (params.beam_width or 1) == 1
    unset = all(getattr(request, name) is None or getattr(request, name) is False for name in _NOT_FOR_FUSION)
    return one_answer and unset and not scores_prompt and request.bidir_prefix_len in (None, -1)


@dataclass
class FindMode:
    """The state of find mode in one HTTP server."""

    endpoint: Endpoint
    prompts: PromptBuilder
    profile: ModelProfile
    selector: Selector
    ratio: float | None
    remover: PassageRemover
    finder: Finder
    audits: SGLangAudits
    rollout: Rollout
    is_on: bool
    """False if fusion is off, as the scheduler's log explains. Learned passages still expire."""

    @classmethod
    def start(cls, manager: Any) -> "FindMode":
        arguments, endpoint, ratio = (
            manager.server_args,
            endpoint_of(manager),
            env_number("QCFUSE_RATIO", None),
        )
        spec = ModelSpec.find(arguments.model_path, arguments.revision, arguments.download_dir)
        folder, prompts = open_store(spec.name), PromptBuilder(spec)
        if (selector := resolve_method(os.environ.get("QCFUSE_METHOD", DEFAULT_METHOD))) is None:
            raise RequestError("$QCFUSE_METHOD is 'full', which uses no cached passages.")
        warn_if_uncalibrated(folder, spec, profile := load_profile(folder, spec))
        default_ratio, min_ratio = (
            Ratio.of(profile, selector, *given).effective(
                math.inf, corrected=bool(profile.correction_for(selector))
            )
            for given in ((ratio, None), (0.0, 1.0 if ratio is None else ratio))
        )
        endpoint.metrics.ratio.set(default_ratio)
        remover = PassageRemover(folder, endpoint.forget_from_thread)
        controller = controller_from_environment(default_ratio, min_ratio)
        audits = SGLangAudits(endpoint, controller, partial(remover.epoch, DEFAULT_TENANT))
        finder, is_on = Finder(folder, prompts, remover), not why_unfused(arguments)
        rollout = Rollout(folder, shadows=audits.shadow > 0)
        finding = cls(endpoint, prompts, profile, selector, ratio, remover, finder, audits, rollout, is_on)
        Janitor(folder.settings.learned_ttl, finding.sweep, remover.scrub).start()
        return finding

    def sweep(self) -> None:
        self.remover.expire()
        self.remover.follow()
        self.finder.sweep()

    def enter_epoch(self, tokenized: Any) -> tuple[str, str]:
        """Salt a request, fused or not, so that it misses all that was cached before the last removal.

        Returns the caller's salt and the cache epoch. Until something is removed, the request is unchanged.
        """
        # SGLang keeps callers apart by either field.
        salt, extra = tokenized.cache_salt, tokenized.extra_key
        self.remover.catch_up()
        if (epoch := self.remover.epoch(DEFAULT_TENANT)) != _FIRST_EPOCH:
            tokenized.cache_salt = digest(salt or "", epoch)
        return repr((salt, extra)) if extra else salt or "", epoch

    def request(self, tokenized: Any, salt: str, epoch: str, adapter: str) -> Request:
        """Find the prompt's passages and plan its fusion. SGLang samples by its own request's parameters."""
        encode_params = replace(
            EncodeParams.of(self.selector, self.prompts, DEFAULT_TENANT, salt), adapter=adapter
        )
        encode_later = partial(self.endpoint.background_encoder.add, encode_params=encode_params)
        prompt = Prompt(tuple(tokenized.input_ids))
        learns = not salt_was_dropped() and epoch == self.remover.epoch(DEFAULT_TENANT)
        prompt = self.finder.find(prompt, DEFAULT_TENANT, salt, encode_later, wait=False, learns=learns)
        asyncio.get_running_loop().call_soon(self.finder.learn)  # Once the request is on its way.
        ratio, audit_ceiling = self.ratio, None
        if controller := self.audits.auditor.controller:
            ratio, audit_ceiling = controller.ratio, 1.0 if ratio is None else ratio
        request = Request(prompt=prompt, encode_params=encode_params, on_miss="background", epoch=epoch)
        request = plan_fusion(
            request, self.selector, self.profile, self.prompts.offset_decoder, ratio, audit_ceiling
        )
        return request if learns else replace(request, fused_namespace="")

    def watch(self, request: Request, tokenized: Any) -> ObservedRequest:
        """Observe a request on the fused side, to queue its misses and offer its answer for an audit."""
        endpoint, auditor = self.endpoint, self.audits.auditor
        keys = {name: getattr(tokenized, name) for name in ("cache_salt", "extra_key", "routed_dp_rank")}

        def on_report(report: protocol.JobReport) -> None:
            self.is_on &= not report.fusion_disabled
            endpoint.queue_misses(request, report)

        def on_answer(prefill: PrefillInfo, answer: Sequence[int]) -> None:
            if prefill.ratio is not None:
                endpoint.metrics.ratio.set(prefill.ratio)
            compare = partial(self.audits.compare, keys)
            auditor.offer(request, prefill, answer, compare, steered=auditor.controller is not None)

        return ObservedRequest(request, endpoint.metrics, on_report, on_answer, "fused")

    def watch_exact(self, request: Callable[[], Request]) -> ObservedRequest:
        """Observe an exact request. `request` is called after the answer, so finding delays no token."""
        audits, context = self.audits, copy_context()

        def learn(answer: Sequence[int]) -> None:
            try:
                learned = request()
                if self.rollout.shadows:
                    audits.auditor.shadow(learned, answer, audits.shadow_prefill, partial(audits.compare, {}))
            except Exception as error:  # Nobody waits for this.
                log.error("QCFuse learned nothing from a request: %r", error)

        def on_answer(answer: Sequence[int]) -> None:
            asyncio.get_running_loop().call_later(_LEARN_DELAY_S, learn, answer, context=context)

        return ObservedRequest(
            None, self.endpoint.metrics, lambda _: None, side="exact", on_exact_answer=on_answer
        )


def attach_job(manager: Any, asked: Any, tokenized: Any, *, opted_out: bool) -> None:
    """Give a tokenised request a job if it has known passages. On any error it runs as an ordinary one."""
    try:
        if not hasattr(manager, _ATTRIBUTE):
            setattr(manager, _ATTRIBUTE, None)  # So that a failure to start is logged only once.
            setattr(manager, _ATTRIBUTE, FindMode.start(manager))
        finding = getattr(manager, _ATTRIBUTE)
        if not (finding and isinstance(tokenized, TokenizedGenerateReqInput)):
            return
        salt, epoch = finding.enter_epoch(tokenized)
        is_health_check = str(asked.rid).startswith("HEALTH_CHECK")
        if opted_out or is_health_check or not (finding.is_on and _can_fuse(tokenized)):
            return
        side = finding.rollout.side(lambda: digest(salt, finding.finder.opening(tokenized.input_ids)))
        if side is None:
            return
        request = partial(finding.request, tokenized, salt, epoch, asked.lora_path or "")
        if side == "exact":
            asked.qcfuse_watched = finding.watch_exact(request)
            return
        if (fused := request()).prompt.spans:
            params, job = tokenized.sampling_params, protocol.Generate(request=fused)
            params.custom_params = {**(params.custom_params or {}), **protocol.as_custom_params(job)}
        asked.qcfuse_watched = finding.watch(fused, tokenized)
    except Exception as error:
        log.error("QCFuse finds no passages: %r", error)
