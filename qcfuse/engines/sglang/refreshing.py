"""In each of SGLang's scheduler ranks: a method's turn before each step of decoding its request."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from qcfuse.engines.sglang.starting import worker_of
from qcfuse.engines.sglang.support import REFRESHERS
from qcfuse.engines.sglang.worker import explain


def refresh(runner: Any, batch: Any, reqs: Sequence[Any]) -> None:
    """A method that fails is named in the log, and its request is decoded over the KV as it stands."""
    worker, lengths = worker_of(runner), batch.extend_seq_lens_cpu or [1] * len(reqs)
    for req, length, end in zip(reqs, lengths, accumulate(lengths), strict=True):
        if (refresher := REFRESHERS.get(req)) is None or length > 1:
            continue
        if (position := int(batch.positions[end - 1])) >= len(refresher.prompt):
            try:
                worker.refresh(req, refresher, int(batch.input_ids[end - 1]), position)
            except Exception as error:
                explain(error)
                del REFRESHERS[req]
    worker.model.adapt(batch)
