import pytest
import torch
from torch import nn

from helpers import stock_model
from qcfuse.engines.embedded.model import fuse_norms


def test_fused_norms_change_no_logit(family_folder):
    model, tokens = stock_model(family_folder), torch.arange(5, 25)[None]
    expected = model(tokens).logits
    fuse_norms(model)
    assert (model(tokens).logits - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("family", "is_plain"), [("llama", True), ("qwen3", True), ("gemma3", False)])
def test_only_plain_norms_are_replaced(tiny, family, is_plain, dtype):
    fuse_norms(model := stock_model(tiny(family)).to(dtype))
    kinds = {type(own) for name, own in model.named_modules() if name.endswith("norm")}
    assert kinds == {nn.RMSNorm} if is_plain else nn.RMSNorm not in kinds
