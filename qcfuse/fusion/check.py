"""Finding out, from what a loaded model does, whether fusion can serve it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qcfuse.errors import ModelError
from qcfuse.fusion.seam import KV, Attend, Model, Rotations, Tailoring
from qcfuse_kernels import RowLayout, rotate, sparse_attention, through

_POSITIONS = (0, 1, 7, 61, 509, 2039)
_ROWS = 12
_FIRST_TOKEN = 300
"""Past the special tokens and single bytes, with which vocabularies start."""
_KEY_TOLERANCE = 0.03
_LOGIT_TOLERANCE = {4: 0.01, 2: 0.15}
"""By the bytes of a number. Rounding alone moves the logits of a 16-bit model by a few hundredths."""


class Unsupported(Exception):
    """Its message says what a model does that fusion cannot follow."""


@contextmanager
def checking(name: str) -> Iterator[None]:
    """Whatever goes wrong within it refuses the model."""
    try:
        yield
    except Exception as error:  # The code of a model that we do not know can fail in any way.
        reason = (
            error if isinstance(error, Unsupported) else f"it does not run with our attention ({error!r})"
        )
        raise ModelError(f"Fusion cannot serve model {name!r}: {reason}. Choose another model.") from error


def stored_frequencies(module: nn.Module) -> list[Tensor]:
    """Those of each rotary embedding that is written in the manner of Transformers."""
    return [buffer for name, buffer in module.named_buffers() if name.endswith("inv_freq")]


def _keys_of_a_lone_token(model: Model, token: int, positions: Tensor) -> Tensor:
    """[layers, positions, KV heads, head size], with each row attending to itself alone."""
    geometry, found = model.geometry, []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        if any(half.shape[1:] != (geometry.kv_heads, geometry.head_size) for half in fresh):
            raise Unsupported(f"the KV of layer {layer} has not the shape that its config gives")
        found.append((layer, fresh.keys.to(torch.float32, copy=True)))
        return fresh.values.repeat_interleave(queries.shape[1] // geometry.kv_heads, dim=1)

    model.run(torch.full_like(positions, token), positions, attend)
    if [layer for layer, _ in found] != list(range(geometry.layers)):
        raise Unsupported("not each of its layers has one attention that can be replaced")
    return torch.stack([keys for _, keys in found])


@torch.inference_mode()
def find_rotations(model: Model, candidates: Iterable[Tensor], vocabulary: int, limit: int) -> Rotations:
    """For each layer, the frequencies with which a moved key equals one that is computed in place.

    A token that sees only itself has the same state wherever it stands, so its keys differ by their
    rotation alone. Anything else that carries position, or state from row to row, shows here too.
    """
    half = model.geometry.head_size // 2
    fitting = [own.float().cpu() for own in candidates if own.shape == (half,)]
    frequencies = torch.stack([torch.zeros(half), *fitting]).unique(dim=0)
    positions = torch.tensor(_POSITIONS).clamp(max=limit - 1)
    keys = _keys_of_a_lone_token(model, _FIRST_TOKEN % vocabulary, positions.to(model.device)).cpu()

    def lengths(pairs: Tensor) -> Tensor:
        return torch.hypot(*pairs.chunk(2, dim=-1))

    def errors(own: Tensor) -> Tensor:
        """[layers]. Each pair counts alike, since a few huge ones would hide the rest."""
        angles = positions[:, None, None] * own
        moved = rotate(keys[:, :1].expand_as(keys), angles.cos(), angles.sin())
        return (lengths(moved - keys) / lengths(keys).clamp(min=1e-12)).clamp(max=1).mean((2, 3)).amax(1)

    least, best = torch.stack(list(map(errors, frequencies))).min(0)
    if wrong := [layer for layer, error in enumerate(least.tolist()) if not error <= _KEY_TOLERANCE]:
        raise Unsupported(
            f"at layer {wrong[0]}, a moved key differs from one computed in place. Its RoPE may be "
            "interleaved or partial, or its layers may carry a state from token to token"
        )
    used, kinds = best.unique(return_inverse=True)
    return Rotations(frequencies[used].to(model.device), kinds.tolist())


@torch.inference_mode()
def check_logits(
    model: Model, vocabulary: int, head: Callable[[Tensor], Tensor], own: Callable[[Tensor, Attend], Tensor]
) -> None:
    """Our pass, with `head` on its last states, must give the logits of the model's `own` pass.

    That gets the tokens, and an attention that it may use. It returns the logits of the last rows.
    """
    positions = torch.arange(_ROWS, device=model.device)
    tokens, layout = (_FIRST_TOKEN + 37 * positions) % vocabulary, RowLayout([positions.cpu()], [positions])

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        keys, values = (half.float().contiguous() for half in fresh)
        with through(triton=False):  # No kernel is compiled for float32 just for this.
            attended = sparse_attention(
                queries.float(), keys, values, layout, model.scale, model.windows[layer]
            )
        return attended.to(queries.dtype)

    expected = own(tokens, attend)[-_ROWS // 2 :].float()
    hidden = model.run(
        tokens, positions, attend, Tailoring({model.geometry.layers - 1: positions[-len(expected) :]})
    )
    assert hidden is not None
    errors = (head(hidden[-len(expected) :]).float() - expected).std(-1) / expected.std(-1)
    # The median, since rounding may send one row to other experts.
    if not (error := float(errors.median())) <= _LOGIT_TOLERANCE[model.geometry.dtype.itemsize]:
        raise Unsupported(f"with our attention, its logits differ from its own by {error:.0%}")
