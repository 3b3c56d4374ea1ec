"""Fitting a whole correction."""

from collections.abc import Sequence
from dataclasses import replace

from qcfuse.fusion.correction import Correction
from qcfuse.progress import track
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse_eval.calibration.lessons import study
from qcfuse_eval.calibration.ranking import fit_ranker, layers_to_read
from qcfuse_eval.calibration.regression import Regression


def fit(runtime: Runtime, groups: Sequence[Sequence[Query]]) -> Correction:
    """The queries of a group have the same passages, and each has its answer as `scored`."""
    regression, layers, lessons = Regression(), layers_to_read(max(runtime.profile.critical_layers)), []
    for queries in track(groups, "Fitting the correction", enabled=True):
        try:
            lessons += study(runtime, queries, layers, regression)
        finally:
            runtime.forget(queries[0].passages or (), queries[0].tenant)
    return replace(regression.correction, ranker=fit_ranker(lessons, layers))
