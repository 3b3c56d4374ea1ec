"""A store's folder, its format version and its remembered settings."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qcfuse.config import Settings
from qcfuse.errors import StoreError
from qcfuse.store.database import DATA_FILE, Database
from qcfuse.utils import files

FORMAT = 1
MANIFEST = "qcfuse-store.json"
CATALOGUE_TABLES = ("settings", "tenants", "documents", "chunks", "numbers", "uses", "vectors", "released")


class LostCatalogue(StoreError):
    """The store has a manifest but no catalogue. Making a new one would hide the loss."""


class StoreFolder:
    """The paths and settings of a store. Opening one reads the manifest and writes nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.catalogue = self.path / files.CATALOGUE
        self.kv = self.path / "kv"
        self.passages = self.path / "passages"
        self.calibration = self.path / "calibration"
        self._manifest = self.path / MANIFEST
        try:
            if self.path.exists() and not self.path.is_dir():
                raise StoreError(f"{self.path} is a file. A store is a folder: choose another path.")
            self.settings = self._read() if self.exists() else Settings()
            if self.exists() and not (self.catalogue / DATA_FILE).exists():
                raise LostCatalogue(
                    f"The store at {self.path} has lost its catalogue. "
                    "Restore the store from a copy, or delete it and index again."
                )
        except OSError as error:
            raise StoreError(f"Cannot open {self.path}: {error.strerror}. Check its permissions.") from error

    def exists(self) -> bool:
        return self._manifest.exists()

    def require(self) -> "StoreFolder":
        if not self.exists():
            raise StoreError(f"There is no store at {self.path}. Make one with `qcfuse index PATH`.")
        return self

    def make(self) -> None:
        """Create the store, private to its user. A folder that holds other things keeps its permissions."""
        if not self.catalogue.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            if self.path.stat().st_uid == os.geteuid() and not any(self.path.iterdir()):
                self.path.chmod(self.path.stat().st_mode & ~0o077)
            self.catalogue.mkdir(files.PRIVATE, exist_ok=True)

    def save(self, settings: Settings) -> None:
        """Create the store if it is new, and remember `settings` if it is writable."""
        if not self.exists() or (settings != self.settings and os.access(self.path, os.W_OK)):
            with self._writing():
                self.make()
                # The catalogue comes first, so that a manifest without one always means a loss.
                Database.open(self.catalogue, CATALOGUE_TABLES)
            chosen = {name: value for name, value in settings.remembered().items() if value is not None}
            self.write(self._manifest, json.dumps({"format": FORMAT, **chosen}, indent=2))
        self.settings = settings

    def write(self, path: Path, content: str | bytes) -> None:
        """Atomically replace a small file in the folder."""
        draft = self.path / f".{MANIFEST}.{uuid.uuid4().hex}"
        with self._writing():
            try:
                with files.create(draft) as file:
                    file.write(content.encode() if isinstance(content, str) else content)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self.path}: {error.strerror}. Choose a writable folder with room."
            ) from error

    def _read(self) -> Settings:
        try:
            saved = json.loads(self._manifest.read_bytes())
            if saved["format"] > FORMAT:
                raise StoreError(
                    f"The store at {self.path} has format {saved['format']}, and this version of QCFuse "
                    f"reads up to {FORMAT}. Upgrade QCFuse."
                )
            return Settings().overridden(
                **Settings.from_arguments(saved) | {"model": saved["model"], "shared_store": None}
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StoreError(
                f"Cannot read {self._manifest} ({error!r}). Restore it, or delete it and index again: "
                "it holds settings only."
            ) from error
