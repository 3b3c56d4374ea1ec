"""Fitting a correction: ridge regressions from a token's features to the error of its cached KV."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcfuse.engines.embedded.decode import extend
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.correction import Correction
from qcfuse.fusion.encode import encode
from qcfuse.fusion.features import describe
from qcfuse.fusion.rotary import Repositioner
from qcfuse.fusion.seam import KV
from qcfuse.progress import track
from qcfuse.prompt.tokens import Prompt

_RIDGE = 3.0
_LEAST_ERROR = 1e-6


def _errors(
    model: TransformersModel, prompt: Prompt, cached: KV, origin: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The cached tokens' features, the features' products with their errors, and the log of each error."""
    positions = torch.tensor(prompt.context)
    offsets = torch.cat([torch.arange(span.length) for span in prompt.spans])
    features = describe(torch.tensor(prompt.tokens), positions, offsets)
    exact = model.geometry.pool(prompt.extent.stop, model.device)
    extend(model, exact, prompt.tokens[: prompt.extent.stop], 0)
    back, on_device = Repositioner(model, origin + offsets - positions), features.to(model.device)
    products, sizes = [], torch.zeros(len(positions), device=model.device)
    for layer in range(layers := model.geometry.layers):
        wanted = back.kv(layer, exact.layer(layer).rows(slice(prompt.extent.start, None)))
        for right, stored in zip(wanted, cached.layer(layer), strict=True):
            error = (right.float() - stored.float()).flatten(1)
            products.append(on_device.T @ error)
            if layer >= layers // 3:  # The first layers hardly drift.
                sizes += error.square().mean(1) / (stored.float().var(0).mean() + _LEAST_ERROR)
    return features, torch.cat(products, 1).cpu(), (sizes.cpu() + _LEAST_ERROR).log()


@torch.inference_mode()
def fit(model: TransformersModel, prompts: Sequence[Prompt], primer: Sequence[int]) -> Correction:
    """It keeps only sums, so its memory does not grow with the number of prompts."""
    geometry, (primer_kv,) = model.geometry, encode(model, [primer])
    gram = products = torch.zeros((), dtype=torch.float64)
    for prompt in track(prompts, "Fitting the correction", enabled=True):
        cached = KV.join(encode(model, [chunk.tokens for chunk in prompt.chunks], primer, primer_kv))
        features, own, log_errors = _errors(model, prompt, cached, len(primer))
        gram = gram + features.double().T @ features.double()
        products = products + torch.cat([own, features.T @ (log_errors - log_errors.mean())[:, None]], 1)
    solved = torch.linalg.solve(gram + _RIDGE * torch.eye(len(gram)), products.double()).float()
    shifts = solved[:, :-1].unflatten(1, (geometry.layers, 2, geometry.kv_heads, geometry.head_size))
    return Correction(KV(*shifts.permute(2, 1, 0, 3, 4)), solved[:, -1].clone())
