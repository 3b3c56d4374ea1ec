"""Fitting a whole correction."""

from collections.abc import Sequence
from dataclasses import replace

from qcfuse.correction.calibration.lessons import study
from qcfuse.correction.calibration.ranking import fit_ranker
from qcfuse.correction.calibration.regression import Regression
from qcfuse.correction.ranker import layers_to_read
from qcfuse.correction.shift import Correction
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.progress import track
from qcfuse.request import Request


def fit(engine: EmbeddedEngine, groups: Sequence[Sequence[Request]]) -> Correction:
    """A group's requests share their passages. Each has the method `LOOKING`, and an answer as `scored`."""
    layers = layers_to_read(max(groups[0][0].critical_layers), engine.model.geometry.layers)
    regression, lessons = Regression(), []
    for requests in track(groups, "Fitting the correction", enabled=True):
        try:
            lessons += study(engine, requests, layers, regression)
        finally:
            engine.forget([chunk.owner for chunk in requests[0].prompt.chunks])
    return replace(regression.correction, ranker=fit_ranker(lessons, layers))
