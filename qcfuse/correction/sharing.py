"""Sharing a model's calibration among replicas. The latest one wins."""

import json
import logging
import os
from contextlib import suppress

from qcfuse.correction.files import file_name
from qcfuse.correction.profile import load_profile, profile_path
from qcfuse.errors import StoreError
from qcfuse.models.spec import ModelSpec
from qcfuse.store.folder import StoreFolder

log = logging.getLogger(__name__)


def share_calibration(url: str, folder: StoreFolder, spec: ModelSpec) -> None:
    """Give the shared store this one's, or take a later one from there."""
    from qcfuse.store.shared.connection import PREFIX, Connection, Unavailable, seal, unseal

    connection, key, path = Connection(url), f"{PREFIX}profile:{spec.signature()}", profile_path(folder, spec)
    made = path.stat().st_mtime_ns // 10**9 if path.exists() else 0
    with suppress(Unavailable):
        saved = unseal(key, connection.run(lambda client: client.get(key))) or b'[0, "", ""]'
        head, _, correction = saved.partition(b"\n")
        their_time, profile, name = json.loads(head)
        if made > their_time:
            fitted = load_profile(folder, spec).correction
            file = folder.path / file_name(name := fitted.name if fitted else "")
            value = json.dumps([made, path.read_text(), name]).encode() + b"\n"
            value += file.read_bytes() if file.exists() else b""
            connection.run(lambda client: client.set(key, seal(key, value)), bulky=True)
        elif made < their_time:
            try:
                folder.make()
                if correction and name.replace("-", "").isalnum():
                    folder.write(folder.path / file_name(name), correction)
                folder.write(path, profile)
                os.utime(path, (their_time, their_time))
            except (StoreError, OSError) as error:
                log.warning("The shared store's calibration is not used. %s", error)
