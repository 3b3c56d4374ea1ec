"""Fitting a whole correction."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from qcfuse.fusion.correction import Correction
from qcfuse.models.tokenizer import load_tokenizer
from qcfuse.progress import track
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse_eval.calibration.lessons import study
from qcfuse_eval.calibration.ranking import fit_ranker, layers_to_read
from qcfuse_eval.calibration.regression import Regression


def _code_tokens(model: Path) -> tuple[Tensor, Tensor]:
    """A ranker's `capitals` and `digits`."""
    tokenizer = load_tokenizer(model)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    capitals = [bool(re.fullmatch(" ?[A-Z]+", text)) for text in texts]
    digits = [len(text.strip()) if re.fullmatch(r" ?\d+", text) else 0 for text in texts]
    return torch.tensor(capitals).nonzero().flatten(), torch.repeat_interleave(torch.tensor(digits))


def fit(runtime: Runtime, groups: Sequence[Sequence[Query]]) -> Correction:
    """The queries of a group have the same passages, and each has its answer as `scored`."""
    regression, layers, lessons = Regression(), layers_to_read(max(runtime.profile.critical_layers)), []
    for queries in track(groups, "Fitting the correction", enabled=True):
        try:
            lessons += study(runtime, queries, layers, regression)
        finally:
            runtime.forget(queries[0].passages or (), queries[0].tenant)
    ranker = fit_ranker(lessons, layers, _code_tokens(runtime.spec.folder))
    return replace(regression.correction, ranker=ranker)
