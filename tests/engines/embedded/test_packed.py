"""Packed weights are the checkpoint's own, and give the same answers."""

import shutil

import pytest
import torch
from torch import nn

from helpers import QUESTION, A, B, assert_same_distribution, output_of, python, stock_model
from qcfuse.engines import packed_linear
from qcfuse.engines.packed_linear import PackedLinear, pack_float16, pack_onednn
from qcfuse.fusion.interface import ForwardStopped
from qcfuse.utils.processor import cpu_has_bfloat16

pytestmark = pytest.mark.skipif(
    torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="FBGEMM needs an x86 processor"
)


def layer(size=1.0, dtype=torch.bfloat16):
    torch.manual_seed(0)
    linear = nn.Linear(400, 240).requires_grad_(False)
    linear.weight.copy_((linear.weight * size).to(dtype))
    return linear


def packed(linear, way=pack_float16):
    return way(linear.weight, linear.bias) or linear


@pytest.mark.parametrize(
    ("size", "dtype"), [(1, torch.float16), *((size, torch.bfloat16) for size in (0, 1e-9, 1, 1e9))]
)
def test_no_bit_of_a_weight_changes(size, dtype):
    ours = packed(linear := layer(size, dtype))
    assert isinstance(ours, PackedLinear)
    assert torch.equal(ours.weight, linear.weight)
    rows = torch.randn(1, 400, 7).mT / (size or 1)
    torch.testing.assert_close(ours(rows), linear(rows))


@pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * cpu_has_bfloat16()])
def test_no_bit_changes_in_blocks_either(dtype):
    ours = packed(linear := layer(1, torch.float32).to(dtype), pack_onednn)
    assert isinstance(ours, PackedLinear)
    assert torch.equal(ours.weight, linear.weight)
    for rows in torch.randn(1, 400, 7).mT.to(dtype), torch.zeros(0, 400, dtype=dtype):
        torch.testing.assert_close(ours(rows), linear(rows), atol=2e-5 + torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("weight", [1 + 2**-12, 2**-60, torch.inf, torch.nan])
def test_one_weight_that_float16_cannot_hold_keeps_its_layer_as_it_is(weight):
    linear = layer()
    linear.weight[3, 5] = weight
    assert packed(linear) is linear


@pytest.mark.parametrize("way", [pack_float16, pack_onednn])
def test_gradients_pass_through_as_calibration_needs(way):
    ours, rows = packed(linear := layer(), way), torch.randn(7, 400, requires_grad=True)
    with torch.inference_mode():
        assert ours.weight.dtype == torch.float32, "as a model may ask during a request"
    torch.testing.assert_close(*(torch.autograd.grad(f(rows).square().sum(), rows) for f in (ours, linear)))


@pytest.mark.parametrize("way", [pack_float16, pack_onednn])
@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gemma3"])
def test_a_16_bit_checkpoint_answers_alike_packed_or_not(open_rag, tiny, tmp_path, monkeypatch, family, way):
    folder = shutil.copytree(tiny(family), tmp_path / "rounded")
    stock_model(tiny(family), torch.bfloat16).save_pretrained(folder)
    answers = []
    monkeypatch.setattr(packed_linear, "_MIN_WEIGHTS", 0)
    for pays in (False, True):
        monkeypatch.setattr(packed_linear, "pack", way if pays else lambda *_: None)
        rag = open_rag(folder)
        modules = rag._runtime.engine.model.module.modules()
        assert any(isinstance(module, PackedLinear) for module in modules) == pays
        answers.append(rag.ask(QUESTION, passages=[A, B], ratio=0.3, max_tokens=6, top_logprobs=5))
        rag.close()
    assert_same_distribution(*answers)
    assert answers[1].stats.chunk_hits == 2, "the KV of either serves the other"


def check_sglangs_layer():
    from sglang.srt.layers.linear import ReplicatedLinear

    from qcfuse.engines.sglang.model import PackedCopies

    linear, theirs, rows = layer(), ReplicatedLinear(400, 240).requires_grad_(False), torch.randn(7, 400)
    theirs.load_state_dict(linear.state_dict())
    copies = PackedCopies([theirs, nn.SiLU()])
    theirs.weight.zero_()
    with pytest.raises(ForwardStopped), copies.in_use():
        torch.testing.assert_close(theirs(rows)[0], linear(rows))
        raise ForwardStopped
    assert torch.equal(theirs(rows)[0], linear.bias.expand(7, -1))


@pytest.mark.sglang
def test_sglangs_layers_use_the_packed_copy_only_within_our_pass():
    """In a process of its own, because importing SGLang's layers patches Transformers."""
    assert output_of(
        python("from engines.embedded import test_packed as t; t.check_sglangs_layer(); print('ok')")
    ).endswith("ok\n")
