"""Errors that the user can fix. Each message names the cause and the remedy."""


class QCFuseError(Exception):
    """The base of every error that QCFuse raises on purpose."""


class RequestError(QCFuseError, ValueError):
    """An argument is wrong."""


class TooLongError(RequestError):
    """A prompt does not fit in the model's context window. `tokens` is the size of the window."""

    tokens: int = 0


class CallError(QCFuseError):
    """A model has written a tool call that cannot be read."""


class ModelError(QCFuseError):
    """A model cannot be found, loaded or fused correctly."""


class DocumentError(QCFuseError):
    """A file cannot be found or read."""


class EngineError(QCFuseError):
    """SGLang cannot be started or reached, or cannot serve fusion as it is set up."""


class StoreError(QCFuseError):
    """A store cannot be opened or written."""
