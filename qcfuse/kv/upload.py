"""Copying KV to a GPU beside the compute, with the host waiting for neither."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Arriving(NamedTuple):
    tensor: Tensor
    event: Any = None
    """Marks the end of the copies that fill it, if they may still be running."""

    def claim(self) -> Tensor:
        """The tensor, for use on this thread's stream, which is made to wait for it."""
        if self.event is not None and self.tensor.is_cuda:
            stream = torch.cuda.current_stream(self.tensor.device)
            stream.wait_event(self.event)
            self.tensor.record_stream(stream)  # Else the next copy could take its memory too soon.
        return self.tensor


class Uploader:
    """A stream of its own for copies to `device`. The CPU will do as one, and copies at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream(device) if device.type == "cuda" else self._backend.Stream()
        self._copying: list[tuple[Any, Sequence[Tensor]]] = []
        """Parts are kept until their copies have ended, so that their memory is not used again too soon."""
        self._lock = threading.Lock()

    @torch.inference_mode()
    def join(self, parts: Sequence[Tensor]) -> Arriving:
        """`parts` end to end. Each is in pinned memory, or on the device already."""
        sizes = [len(part) for part in parts]
        with self._lock, self._backend.stream(self._stream):
            self._copying = [pair for pair in self._copying if not pair[0].query()]
            joined = torch.empty((sum(sizes), *parts[0].shape[1:]), dtype=parts[0].dtype, device=self._device)
            torch._foreach_copy_(joined.split(sizes), list(parts), non_blocking=True)
            event = self._backend.Event()
            event.record(self._stream)
            self._copying.append((event, parts))
        return Arriving(joined, event)
