"""The store of an SGLang worker, which each of its processes opens."""

import os

from qcfuse.config import DEFAULT_STORE
from qcfuse.store.folder import StoreFolder


def open_store(model: str | None = None) -> StoreFolder:
    """With the environment's settings in place of its own. Given a `model`, it is made if it is not there."""
    folder = StoreFolder(os.environ.get("QCFUSE_STORE", DEFAULT_STORE))
    settings = folder.settings.with_environment(os.environ)
    if model and not folder.exists():
        folder.save(settings.overridden(model=model))
    folder.settings = folder.settings.with_environment(os.environ)
    return folder
