"""Checks that run a loaded model, to find how its keys rotate and whether fusion can serve it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qcfuse.errors import ModelError
from qcfuse.fusion.attention import FoldedLayout
from qcfuse.fusion.hybrid import body_of, recur_and_summarise, recur_from_states
from qcfuse.fusion.interface import KV, AttentionFn, CachedSpan, ForwardOptions, MixerFn, Model, RopeParams
from qcfuse_kernels import Pairing, RowLayout, force_backend, rotate, sparse_attention

_POSITIONS = (0, 1, 7, 61, 509, 2039)
_ROWS = 12
_FIRST_TOKEN = 300
"""The checks use ids from here on, past the special tokens and single bytes that start a vocabulary."""
_KEY_TOLERANCE = 0.03
_LOGIT_TOLERANCE = {4: 0.01, 2: 0.15}
"""Keyed by the dtype's size in bytes. Rounding alone moves a 16-bit model's logits by a few hundredths."""


class Unsupported(Exception):
    """A check failed. The message says what the model does that fusion cannot reproduce."""


@contextmanager
def refuse_model_on_error(name: str) -> Iterator[None]:
    """Turn any error in the block into a `ModelError` that refuses the model."""
    try:
        yield
    except Exception as error:  # The code of a model that we do not know can fail in any way.
        reason = (
            error if isinstance(error, Unsupported) else f"it does not run with our attention ({error!r})"
        )
        raise ModelError(f"Fusion cannot serve model {name!r}: {reason}. Choose another model.") from error


def stored_frequencies(module: nn.Module) -> list[Tensor]:
    """The frequencies of each rotary embedding that keeps them in `inv_freq`, as Transformers does."""
    return [buffer for name, buffer in module.named_buffers() if name.endswith("inv_freq")]


def _keys_of_a_lone_token(model: Model, token: int, positions: Tensor) -> Tensor:
    """[layers, positions, KV heads, head size]: one token's keys at each position, seeing only itself."""
    kv_spec, found = model.kv_spec, []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        if any(half.shape[1:] != (kv_spec.kv_heads, kv_spec.head_size) for half in fresh):
            raise Unsupported(f"the KV of layer {layer} has not the shape that its config gives")
        found.append((layer, fresh.keys.to(torch.float32, copy=True)))
        values = model.attention_options[layer].expand(fresh).values
        return values.repeat_interleave(queries.shape[1] // values.shape[1], dim=1)

    def recur(layer: int, rows: Tensor, mix: MixerFn) -> Tensor:
        return torch.cat([mix(row, model.initial_states[layer])[0] for row in rows.split(1)])

    model.run(torch.full_like(positions, token), positions, attend, ForwardOptions(recur=recur))
    if [layer for layer, _ in found] != list(range(kv_spec.layers)):
        raise Unsupported("not each of its layers has one attention that can be replaced")
    return torch.stack([keys for _, keys in found])


def _rotation_errors(keys: Tensor, positions: Tensor, frequencies: Tensor, pairing: Pairing) -> Tensor:
    """[layers, KV heads]: how far keys moved from the first position are from keys computed in place."""
    angles, pairs = positions[:, None, None] * frequencies, len(frequencies)
    moved = rotate(keys[:, :1].expand_as(keys), angles.cos(), angles.sin(), pairing)

    def pair_lengths(vectors: Tensor) -> Tensor:
        others = torch.cat([vectors[..., : pairing.start], vectors[..., pairing.start + 2 * pairs :]], dim=-1)
        return torch.cat(
            [torch.hypot(*pairing.split(vectors, pairs)), others.unflatten(-1, (2, -1)).norm(dim=-2)], -1
        )

    # Errors are relative to each pair's length, or a few huge pairs would hide the rest.
    return (pair_lengths(moved - keys) / pair_lengths(keys).clamp(min=1e-12)).clamp(max=1).mean(3).amax(1)


@torch.inference_mode()
def find_rope_params(model: Model, candidates: Iterable[Tensor], vocabulary: int, limit: int) -> RopeParams:
    """Find the pairing, and each layer's frequencies, that make a moved key equal one computed in place.

    A token that sees only itself has the same hidden state at any position, so its keys differ only by their
    rotation. Any other way of carrying position, or state from row to row, makes the search fail.
    """
    size, positions = model.kv_spec.head_size, torch.tensor(_POSITIONS).clamp(max=limit - 1)
    keys = _keys_of_a_lone_token(model, _FIRST_TOKEN % vocabulary, positions.to(model.device)).cpu()
    # The narrow heads that a wide head is cut into have different frequencies.
    by_head = any(isinstance(options.kv_layout, FoldedLayout) for options in model.attention_options)
    known = [
        part for freqs in candidates if freqs.dim() == 1 for part in freqs.float().cpu().split(size // 2)
    ]

    def try_pairing(pairs: int, pairing: Pairing) -> tuple[Tensor, RopeParams]:
        matching = [row for row in known if len(row) == pairs]
        frequencies = torch.stack([torch.zeros(pairs), *matching]).unique(dim=0)
        errors = torch.stack([_rotation_errors(keys, positions, row, pairing) for row in frequencies])
        min_errors, best = (errors if by_head else errors.mean(2, keepdim=True)).min(0)
        used, kinds = best.unique(dim=0, return_inverse=True)
        return min_errors.amax(1), RopeParams(frequencies[used].to(model.device), kinds.tolist(), pairing)

    trials = (
        try_pairing(pairs, Pairing(start, interleaved))
        for pairs in sorted({size // 2, *map(len, known)}, reverse=True)
        for start in sorted({0, size - 2 * pairs})
        for interleaved in (False, True)
    )
    errors, rotations = min(trials, key=lambda trial: float(trial[0].sum()))
    if wrong := [layer for layer, error in enumerate(errors.tolist()) if not error <= _KEY_TOLERANCE]:
        raise Unsupported(
            f"at layer {wrong[0]}, a moved key differs from one computed in place. It may have positions "
            "other than RoPE, or its layers may carry a state that we cannot reach"
        )
    return rotations


@torch.inference_mode()
def check_summaries(model: Model, vocabulary: int) -> None:
    """Check that a summary made from one recurrent state, applied to another, acts as its tokens would."""
    tokens, body = sample_tokens(vocabulary, model.device), body_of(_ROWS)
    positions, summaries = torch.arange(_ROWS), list[Tensor]()

    def recur(layer: int, rows: Tensor, mix: MixerFn) -> Tensor:
        summarise = recur_and_summarise(
            {layer: model.initial_states[layer]}, model.kv_spec.summary[1], summaries
        )
        output = summarise(layer, rows, mix)
        before = {layer: mix(rows.flip(0), model.initial_states[layer])[1]}
        outside = (positions < body.start) | (positions >= body.stop)
        skipped = CachedSpan(body, torch.stack(summaries))
        skip_body = recur_from_states({0: before}, 0, positions[outside], [skipped])
        stepped = skip_body(layer, rows[outside], mix)[-1].float()
        exact = mix(rows, before[layer])[0][-1].float()
        if not (stepped - exact).norm() <= exact.norm() * _LOGIT_TOLERANCE[model.kv_spec.dtype.itemsize]:
            raise Unsupported(f"a summary of some tokens does not stand for them at recurrent layer {layer}")
        return output

    model.run(tokens, positions.to(model.device), lambda _, queries, __: queries, ForwardOptions(recur=recur))


def sample_tokens(vocabulary: int, device: torch.device) -> Tensor:
    return (_FIRST_TOKEN + 37 * torch.arange(_ROWS, device=device)) % vocabulary


@torch.inference_mode()
def check_logits(
    model: Model,
    vocabulary: int,
    head: Callable[[Tensor], Tensor],
    reference: Callable[[Tensor, AttentionFn], Tensor],
) -> None:
    """Check that a pass with our attention, followed by `head`, gives the logits of the engine's own pass.

    `reference` is that pass. It gets the `sample_tokens` and an attention that it may use, and returns the
    logits of the last rows.
    """
    positions = torch.arange(_ROWS, device=model.device)
    tokens, layout = sample_tokens(vocabulary, model.device), RowLayout([positions.cpu()], [positions])

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        cap, sinks, _ = attention_options = model.attention_options[layer]
        keys, values = (half.float().contiguous() for half in attention_options.expand(fresh))
        with force_backend(triton=False):  # This avoids compiling a float32 kernel just for the check.
            attended = sparse_attention(
                queries.float(), keys, values, layout, model.scale, model.windows[layer], cap, sinks
            )
        return attended.to(queries.dtype)

    expected = reference(tokens, attend)[-_ROWS // 2 :].float()
    # A hybrid's rows are split into three runs, one of a single token, to test how its state carries over.
    recur = recur_from_states({0: dict(enumerate(model.initial_states)), 5: {}, 6: {}}, 0, positions)
    options = ForwardOptions({model.kv_spec.layers - 1: positions[-len(expected) :]}, recur=recur)
    hidden = model.run(tokens, positions, attend, options)
    assert hidden is not None
    errors = (head(hidden[-len(expected) :]).float() - expected).std(-1) / expected.std(-1)
    # Take the median, since rounding may route one row to other experts.
    if not (error := float(errors.median())) <= _LOGIT_TOLERANCE[model.kv_spec.dtype.itemsize]:
        raise Unsupported(f"with our attention, its logits differ from its own by {error:.0%}")
