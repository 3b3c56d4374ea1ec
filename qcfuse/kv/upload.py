"""Copying KV to a GPU beside the compute, with the host waiting for neither."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Arriving(NamedTuple):
    tensors: Sequence[Tensor]
    event: Any = None
    """Marks the end of the copies that fill them, if there are any. They are then parts of one tensor."""

    def claim(self) -> Sequence[Tensor]:
        """The tensors, for use on this thread's stream, which is made to wait for them."""
        if self.event is not None and (first := self.tensors[0]).is_cuda:
            stream = torch.cuda.current_stream(first.device)
            stream.wait_event(self.event)
            first.record_stream(stream)  # Else the next copy could take their memory too soon.
        return self.tensors


class Uploader:
    """A stream of its own for copies to `device`. The CPU will do as one, and copies at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream(device) if device.type == "cuda" else self._backend.Stream()
        self._copying: list[tuple[Any, Sequence[Tensor]]] = []
        """Parts are kept until their copies have ended, so that their memory is not used again too soon."""
        self._lock = threading.Lock()

    @torch.inference_mode()
    def upload(self, parts: Sequence[Tensor]) -> Arriving:
        """Each of the `parts` is contiguous, and in pinned memory unless it is new."""
        sizes = [part.numel() for part in parts]
        with self._lock, self._backend.stream(self._stream):
            self._copying = [pair for pair in self._copying if not pair[0].query()]
            joined = torch.empty(sum(sizes), dtype=parts[0].dtype, device=self._device)
            copies = list(map(Tensor.view_as, joined.split(sizes), parts))
            torch._foreach_copy_(copies, list(parts), non_blocking=True)
            event = self._backend.Event()
            event.record(self._stream)
            self._copying.append((event, parts))
        return Arriving(copies, event)
