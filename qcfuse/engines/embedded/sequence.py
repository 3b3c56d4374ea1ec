"""A running request's KV, which grows with its answer and can wait on the disk."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch
from torch import Tensor

from qcfuse.engines.embedded.decode import extend
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.recurrence import States
from qcfuse.fusion.refresh import Refresher
from qcfuse.fusion.seam import KV

log = logging.getLogger(__name__)

SPARE_TOKENS = 512


class SequenceKV:
    def __init__(self, model: TransformersModel, kv: KV, prompt_tokens: int, states: States) -> None:
        self._model, self._states, self._prompt_tokens = model, states, prompt_tokens
        self._kv: KV | IO[bytes] = kv
        self._length = prompt_tokens
        self.refresher: Refresher | None = None
        self.refreshed_rows = 0.0

    @property
    def kv(self) -> KV:
        """Stacked, and back on the device if it was swapped out."""
        if not isinstance(self._kv, KV):
            with self._kv as file:
                file.seek(0)
                self._kv = self._with_room(KV(*torch.load(file, self._model.device, weights_only=True)))
        return self._kv

    def advance(self, token: int, position: int) -> Tensor:
        """Add a token, and return its hidden state."""
        # Few answers come near `max_tokens`, so room is made as needed.
        if position == self.kv.keys.shape[1]:
            self._kv = self._with_room(self.kv)
        if self.refresher:
            slots = torch.arange(position + 1, device=self._model.device)
            self.refreshed_rows += self.refresher.before(token, self._model, self.kv.layer, slots)
        hidden, self._length = extend(self._model, self.kv, [token], position, self._states), position + 1
        if position > self._prompt_tokens:
            self._states.pop(position, None)
        return hidden

    def score_in_steps(self, hidden: Tensor, answer: Sequence[int]) -> Tensor:
        """[answer, vocabulary]: log-probabilities along an answer, decoded on a copy of the KV."""
        copy = SequenceKV(self._model, self._with_room(self.kv), self._length, self._states)
        copy.refresher = self.refresher and replace(self.refresher)
        later = (copy.advance(token, at) for at, token in enumerate(answer[:-1], self._length))
        return torch.stack(list(map(self._model.next_logits, (hidden, *later)))).log_softmax(-1).cpu()

    def swap_out(self, folder: Path) -> bool:
        """Into a file that has no name, and so goes with it. False if the KV must stay in memory."""
        if isinstance(self._kv, KV):
            try:
                file = TemporaryFile(dir=folder)  # noqa: SIM115 (it is closed when it is read, or dropped)
                torch.save([half.clone() for half in self._kv.rows(slice(self._length))], file)
                file.flush()
            except (OSError, RuntimeError) as error:
                log.warning("A long answer keeps its place, since its KV cannot be put aside: %s", error)
                return False
            self._kv = file
        return True

    @torch.inference_mode()
    def _with_room(self, full: KV) -> KV:
        room = max(self._length - self._prompt_tokens, SPARE_TOKENS)
        kv = self._model.geometry.pool(self._length + room, self._model.device)
        kv.write(torch.arange(self._length, device=self._model.device), full.rows(slice(self._length)))
        return kv
