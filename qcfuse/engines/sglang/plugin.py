"""SGLang's entry points. They load in every SGLang process, so they do little until a job comes."""

import logging
import os
from importlib.metadata import entry_points

from qcfuse.engines.sglang.support import check_version, finds
from qcfuse.errors import EngineError

log = logging.getLogger(__name__)

_PLATFORM = "qcfuse-cpu"


def register() -> None:
    try:
        check_version()
    except EngineError as error:
        log.warning("The QCFuse plugin is off. %s", error)
        return
    from sglang.srt.arg_groups.choices import add_radix_eviction_policy_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from qcfuse.engines.sglang import radix
    from qcfuse.engines.sglang.hooks import HOOKS

    if finds():  # As `launch` does, and for the same reason.
        os.environ.setdefault("SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP", "1")
    add_radix_eviction_policy_choices([radix.NAME])
    for target, hook in HOOKS.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def choose_platform() -> str | None:
    """Our plain CPU platform, unless there is an accelerator or the user has chosen SGLang's CPU build."""
    import torch

    others = [point for point in entry_points(group="sglang.srt.platforms") if point.name != _PLATFORM]
    chosen = os.environ.get("SGLANG_PLATFORM") == _PLATFORM
    if not chosen and (others or os.environ.get("SGLANG_USE_CPU_ENGINE") or torch.accelerator.is_available()):
        return None
    return "qcfuse.engines.sglang.cpu_platform:PlainCpuPlatform"
