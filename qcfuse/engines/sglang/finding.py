"""In SGLang's HTTP server, with $QCFUSE_FIND: giving its own requests a job if they hold known passages."""

import logging
import os
from functools import partial
from typing import Any

from sglang.srt.managers.io_struct import TokenizedGenerateReqInput

from qcfuse.config import DEFAULT_STORE, DEFAULT_TENANT
from qcfuse.engines.base import Recipe, Request, Sampling, precautions, tuning
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.endpoint import endpoint_of
from qcfuse.engines.sglang.routers import salt_was_dropped
from qcfuse.engines.sglang.support import check_arguments
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder
from qcfuse.hashing import digest
from qcfuse.methods.registry import resolve_method
from qcfuse.models.profile import load_profile, warn_if_uncalibrated
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Prompt
from qcfuse.query import Options
from qcfuse.store.folder import StoreFolder
from qcfuse.store.forgetting import Forgetter
from qcfuse.store.janitor import Janitor

log = logging.getLogger(__name__)

_ATTRIBUTE = "qcfuse_finding"
# A request that sets any of these needs every row of its prompt, or has more to it than its tokens.
_NOT_FOR_FUSION = (
    *("input_embeds", "mm_inputs", "positional_embed_overrides", "lora_id", "session_id", "session_params"),
    *("return_hidden_states", "return_routed_experts", "return_indexer_topk"),
    *("multi_item_delimiter_indices", "token_indices_to_pool"),
)


def _can_fuse(request: Any) -> bool:
    if not isinstance(request, TokenizedGenerateReqInput):
        return False
    scores_prompt = request.return_logprob and request.logprob_start_len not in (None, -1)
    # Several samples share one exact prefill through the radix cache.
    one_answer = request.sampling_params.n == 1 and request.sampling_params.max_new_tokens != 0
    unset = all(getattr(request, name) is None or getattr(request, name) is False for name in _NOT_FOR_FUSION)
    return one_answer and unset and not scores_prompt


class Finding:
    def __init__(self, manager: Any) -> None:
        check_arguments(arguments := manager.server_args)
        spec = ModelSpec.find(arguments.model_path, arguments.revision, arguments.download_dir)
        folder = StoreFolder(os.environ.get("QCFUSE_STORE", DEFAULT_STORE))
        if not folder.exists():
            folder.save(folder.settings.with_environment(os.environ).overridden(model=spec.name))
        self._prompts = PromptBuilder(spec)
        ratio = float(os.environ["QCFUSE_RATIO"]) if "QCFUSE_RATIO" in os.environ else None
        options = Options(method=os.environ.get("QCFUSE_METHOD", Options.method), ratio=ratio)
        if (selector := resolve_method(options.method)) is None:
            raise RequestError("$QCFUSE_METHOD is 'full', which uses no cached passages.")
        self._selector, self._ratio, self._endpoint = selector, ratio, endpoint_of(manager)
        self._tuning = tuning(profile := load_profile(folder, spec), selector, ratio)
        warn_if_uncalibrated(folder, spec, profile)
        folder.settings = folder.settings.with_environment(os.environ)
        self._forgetter = Forgetter(folder, self._endpoint.forget_from_thread)
        self.finder = Finder(folder, self._prompts, self._forgetter)
        Janitor(folder, self.sweep).start()

    def sweep(self) -> None:
        self._forgetter.expire()
        self._forgetter.catalogue.release(self._forgetter.forget)
        self._forgetter.follow()
        self.finder.sweep()

    def job(self, request: Any) -> wire.Generate | None:
        # SGLang keeps callers apart by either field.
        salt = (
            repr((request.cache_salt, request.extra_key)) if request.extra_key else request.cache_salt or ""
        )
        recipe = Recipe.of(self._selector, self._prompts, DEFAULT_TENANT, salt)
        later = partial(self._endpoint.backlog.add, recipe=recipe)
        era, learns = self._forgetter.era(DEFAULT_TENANT), not salt_was_dropped()
        prompt = Prompt(tuple(request.input_ids))
        prompt = self.finder.find(prompt, DEFAULT_TENANT, salt, later, wait=False, learns=learns)
        if not prompt.spans:
            return None
        limits = precautions(prompt, self._selector, self._ratio, self._prompts.speller)
        limits["lineage"] = digest(limits["lineage"], era) if limits["lineage"] and learns else ""
        return wire.Generate(
            request=Request(
                prompt=prompt,
                selector=self._selector,
                **self._tuning,
                **limits,
                recipe=recipe,
                on_miss="background",
                sampling=Sampling(max_tokens=1),  # Not used: SGLang samples by the request's own parameters.
            ),
        )


def attach_job(manager: Any, asked: Any, tokenized: Any) -> None:
    """Whatever goes wrong here, the request runs as it would without us."""
    try:
        if not hasattr(manager, _ATTRIBUTE):
            setattr(manager, _ATTRIBUTE, None)  # If it cannot start, that is said once.
            setattr(manager, _ATTRIBUTE, Finding(manager))
        if (
            (finding := getattr(manager, _ATTRIBUTE))
            and _can_fuse(tokenized)
            and (job := finding.job(tokenized))
        ):
            params = tokenized.sampling_params
            params.custom_params = {**(params.custom_params or {}), **wire.as_parameters(job)}
            asked.qcfuse_found = job.request
    except Exception as error:
        log.error("QCFuse finds no passages: %r", error)


def queue_misses(manager: Any, request: Request, reports: list[str | None]) -> None:
    for report in map(wire.Report.model_validate_json, filter(None, reports)):
        missing = [request.prompt.spans[index].chunk for index in report.missing]
        endpoint_of(manager).backlog.add(missing, request.recipe)
