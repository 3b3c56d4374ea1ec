"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import logging
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from qcfuse.errors import ModelError

log = logging.getLogger(__name__)


def _snapshot(name: str, patterns: list[str], revision: str | None, cache: str | None) -> str:
    fetch = partial(
        snapshot_download, name, allow_patterns=patterns, ignore_patterns=["*/*"], cache_dir=cache
    )
    try:
        return str(fetch(revision=revision))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__  # Newer clients wrap it.
        if not isinstance(refusal, HfHubHTTPError) or refusal.response.status_code != 404:
            raise
    # A mirror may name one commit and hold another. Transformers goes by the commit of the config.
    commit = Path(hf_hub_download(name, "config.json", revision=revision, cache_dir=cache)).parent.name
    log.warning("The hub cannot list the commit that it names for %s. Using commit %s.", name, commit)
    return str(fetch(revision=commit))


def download(name: str, patterns: list[str], revision: str | None = None, cache: str | None = None) -> Path:
    """The folder that has those of the model's files that match."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve()
    try:
        return Path(_snapshot(name, patterns, revision, cache))
    except Exception as error:  # The hub client's errors have no common base.
        raise ModelError(
            f"Model {name!r} is not a folder, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, the network, and `hf auth login` for a gated model."
        ) from error
