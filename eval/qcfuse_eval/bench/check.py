"""Whether fusion is right on a device, at a real size. `scripts/gpu` runs this before it times anything.

Usage: python -m qcfuse_eval.bench.check MODEL DEVICE TOKENS
On a CPU this is only a dry run, since both sides then take the PyTorch path.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse import Answer, Context, Selector
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse_eval.bench.baselines import StockTransformers
from qcfuse_eval.bench.harness import Target
from qcfuse_eval.data.datasets import TaskOptions, load_task
from qcfuse_eval.machine import hardware
from qcfuse_kernels import force_backend

_RATIO = 0.2
_TOLERANCES = {2: 0.1, 4: 1e-3}
"""By the dtype's size in bytes. A 16-bit type rounds differently on each path, in every layer."""


@dataclass(frozen=True)
class _FixedSelection(Selector):
    positions: Sequence[int]

    def score(self, context: Context) -> Tensor:
        return torch.isin(context.positions, torch.tensor(self.positions)).float()


def _difference(logits: Tensor, reference: Tensor) -> float:
    """The standard deviation of the error in `logits`, relative to that of `reference`."""
    return float((logits - reference).std() / reference.std())


def check(runtime: Runtime, tokens: int) -> bool:
    """Print how far fusion's logits are from each reference, and return whether all are within tolerance."""
    (example,) = load_task(
        "multi-key", TaskOptions(1, tokens), lambda text: len(runtime.prompts.text_tokens(text))
    )

    def ask(method: str | Selector, ratio: float, *, kernels: bool = True) -> tuple[Answer, Tensor]:
        query = Query.of(
            example.question, passages=example.passages, method=method, ratio=ratio, max_tokens=1, scored=(0,)
        )
        with force_backend(triton=kernels and runtime.device.type == "cuda"):
            answer = (generation := runtime.generate(query)).finish()
        assert generation.scored is not None
        return answer, generation.scored[0]

    answer, fused = ask("qcfuse", _RATIO)
    _, by_pytorch = ask(_FixedSelection(answer.recomputed_positions), _RATIO, kernels=False)
    stock = (
        StockTransformers(runtime.spec.folder, runtime.device, runtime.dtype)
        .logits(answer.prompt_token_ids)
        .float()
        .cpu()
    )
    differences = {
        "ratio 1 against stock Transformers": _difference(ask("qcfuse", 1)[1], stock),
        "fused against the same selection through PyTorch": _difference(fused, by_pytorch),
    }
    # On a GPU each request moves the chunks one tier up.
    for _ in range(2):
        again, logits = ask(_FixedSelection(answer.recomputed_positions), _RATIO)
        differences[f"fused against the same from {again.stats.tier_hits}"] = _difference(logits, fused)
    tolerance = _TOLERANCES[runtime.dtype.itemsize]
    print(f"{len(answer.prompt_token_ids):,} tokens in {runtime.dtype} on {hardware(runtime.device)}")
    for name, difference in differences.items():
        print(
            f"{'ok' if difference <= tolerance else 'WRONG':5} {difference:.5f} (at most {tolerance}): {name}"
        )
    print(f"For scale, method reuse differs from stock by {_difference(ask('reuse', 0)[1], stock):.5f}.")
    return all(difference <= tolerance for difference in differences.values())


if __name__ == "__main__":
    model, device, length = sys.argv[1:]
    with Target(model, device).runtime() as opened:
        sys.exit(not check(opened, int(length)))
