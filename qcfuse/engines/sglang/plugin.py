"""SGLang's entry points. They load in every SGLang process, so they do little until a job comes."""

import logging
import os
from importlib.metadata import entry_points

from qcfuse.engines.sglang import internals
from qcfuse.errors import EngineError

log = logging.getLogger(__name__)

_PLATFORM = "qcfuse-cpu"


def register() -> None:
    """Install the hooks, or warn and leave SGLang as it is if this build of it is not supported."""
    try:
        internals.check()
    except EngineError as error:
        log.warning("The QCFuse plugin is off. %s", error)
        return
    from qcfuse.engines.sglang import hooks, radix_cache

    internals.add_radix_eviction_policy_choices([radix_cache.POLICY_NAME])
    internals.register(vars(hooks))


def choose_platform() -> str | None:
    """Name QCFuse's CPU platform, unless there is an accelerator or the user has chosen another platform."""
    import torch

    others = [point for point in entry_points(group="sglang.srt.platforms") if point.name != _PLATFORM]
    chosen = os.environ.get("SGLANG_PLATFORM") == _PLATFORM
    if not chosen and (others or os.environ.get("SGLANG_USE_CPU_ENGINE") or torch.accelerator.is_available()):
        return None
    return "qcfuse.engines.sglang.cpu_platform:PlainCpuPlatform"
