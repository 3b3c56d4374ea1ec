"""What a test can have done in SGLang's first process before it starts, by naming it in $SERVER_SETUP."""

import os
import sys
import time


def stand_in_for_cuda():
    """SGLang's LoRA and hierarchical cache pin memory, and the cache copies with a CUDA kernel."""
    import torch
    from sglang.srt.mem_cache.pool_host import common, mha

    def unpinned(make):
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    torch.tensor, torch.zeros, torch.empty = map(unpinned, (torch.tensor, torch.zeros, torch.empty))
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cpu.Event.elapsed_time = lambda *_: 1.0
    torch.cpu.Event.__init__ = lambda *_, **__: None
    common._cuda_host_register = lambda *_: None
    mha.transfer_kv_direct, mha.require_kvcacheio_ops = transfer_kv_direct, lambda *_, **__: None


def as_typed():
    """With none of the arguments that QCFuse gives an SGLang on a CPU."""
    for name in ("--device", "--dtype", "--max-total-tokens"):
        del sys.argv[(at := sys.argv.index(name)) : at + 2]
    sys.argv.remove("--sleep-on-idle")


def late_and_slow():
    """It is given no store, so it hashes its weights when the first job comes. That takes a while."""
    from qcfuse.models.spec import ModelSpec

    os.chdir(os.path.dirname(os.environ.pop("QCFUSE_STORE")))  # noqa: PTH120
    fingerprint = ModelSpec.fingerprint
    ModelSpec.fingerprint = lambda spec: time.sleep(7) or fingerprint(spec)
