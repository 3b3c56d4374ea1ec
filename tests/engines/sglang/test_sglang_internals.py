"""The check of what the plugin needs of SGLang, and the parts of it that run without a server."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from helpers import ROOT
from qcfuse import EngineError
from qcfuse.engines.forward_hooks import mlp_on_rows
from qcfuse.engines.sglang import internals
from qcfuse.engines.sglang.staged_pool import StagedPool
from qcfuse.fusion.interface import KV, KVSpec
from qcfuse.fusion.recompute import PrefillWindow


def test_one_file_imports_sglangs_internals():
    importing = [
        path.name
        for path in (ROOT / "qcfuse").rglob("*.py")
        if re.search(r"(from|import) sglang\b|sglang\.srt\.(?!platforms)", path.read_text())
    ]
    assert sorted(importing) == ["cpu_platform.py", "internals.py"]


@pytest.mark.parametrize(
    ("found", "works"),
    [("1.0.1+cu130", True), ("1.0.7", True), ("1.0.2.dev4", True), ("0.5.23", False), ("1.1.0", False)],
)
def test_a_patch_release_or_a_local_build_is_accepted(monkeypatch, found, works):
    monkeypatch.setattr(internals, "version", lambda _: found)
    if works:
        assert internals.check_version() is None
    else:
        with pytest.raises(EngineError, match=f"{found} is installed"):
            internals.check_version()


@pytest.mark.sglang
@pytest.mark.parametrize(
    ("path", "replacement"),
    [
        ("mem_cache.common.release_kv_cache", lambda req, tree_cache, is_insert: None),
        ("managers.req.Req.owned_kv_len", None),
        ("model_executor.forward_context.ForwardContext", None),
    ],
    ids=["parameters", "member", "name"],
)
def test_a_changed_sglang_is_refused_by_the_name_of_the_change(monkeypatch, path, replacement):
    internals.check()
    if replacement:
        monkeypatch.setattr(f"sglang.srt.{path}", replacement)
    else:
        monkeypatch.delattr(f"sglang.srt.{path}")
    with pytest.raises(EngineError, match=path):
        internals.check()


def test_the_last_mlp_may_be_given_quantised_rows_with_their_scales():
    class Scaling(nn.Module):
        def forward(self, rows):
            return rows[0] * rows[1] if isinstance(rows, tuple) else rows

    mlp, rows = Scaling(), torch.arange(1.0, 4)[:, None]
    with mlp_on_rows(mlp, torch.tensor([2])):
        assert mlp((rows, torch.tensor(2))).flatten().tolist() == [2, 4, 6]
        assert mlp(rows).flatten().tolist() == [0, 0, 3]


def test_a_staged_pool_applies_each_layers_scales_and_leaves_the_prefix_alone():
    pool = KV(*torch.full((2, 2, 9, 1, 2), 3.0).to(torch.float8_e4m3fn))
    window = PrefillWindow(torch.zeros(3), slots=torch.tensor([7, 2, 5]), positions=range(1, 3))
    staged = StagedPool(pool.layer, [(1, 1), (2, 0.5)], KVSpec(2, 1, 2, torch.float32), [window], [1])
    kv = staged(1)
    assert [float(half[0, 0, 0]) for half in kv] == [6, 1.5]
    kv.write(torch.tensor([1, 2]), KV(*torch.tensor([8.0, 1e6])[:, None, None].expand(2, 2, 1, 2)))
    staged.store()
    assert [half[1, [7, 2, 5, 0], 0, 0].tolist() for half in (own.float() for own in pool)] == [
        [3, 4, 448, 3],
        [3, 16, 448, 3],
    ]
    assert pool.keys[0].float().unique().tolist() == [3]


@pytest.mark.sglang
def test_the_device_tier_takes_its_share_of_what_sglangs_pool_would_have(tiny, tmp_path, monkeypatch):
    """With the figures of a card of 80 GB, of which the weights have taken 16."""
    from sglang.srt.server_args import prepare_server_args

    from qcfuse.engines.sglang.scheduler import reserve_device_memory

    runner = SimpleNamespace(device="cuda", server_args=prepare_server_args(["--model-path", str(tiny())]))
    monkeypatch.setenv("QCFUSE_STORE", str(tmp_path / "store"))
    monkeypatch.setattr(internals, "get_schedule", lambda: SimpleNamespace(mem_fraction_static=0.85))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (64 * 10**9, 80 * 10**9))
    monkeypatch.setattr(torch, "empty", lambda size, **_: size)
    reserve_device_memory(runner)
    assert (runner.qcfuse_budgets.device, runner.qcfuse_aside) == (13 * 10**9, 14 * 10**9)
