"""What a method can find out between the steps of decoding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.fusion.attention import attention
from qcfuse.fusion.probe import attention_received, check_layers
from qcfuse.fusion.seam import KV, Model, Pool, sent
from qcfuse_kernels import RowLayout


@dataclass(eq=False)
class DecodeStep:
    """What a method can learn just before a token of the answer runs through the model."""

    number: int
    """How many tokens of the answer stand before this one."""
    token: int
    positions: Tensor
    """[tokens]: where the tokens stand that still have their cached KV."""
    scores: Tensor
    """[tokens]: what the method's `score` gave them."""
    _model: Model
    _pool: Pool
    _slots: Tensor
    """Up to this token's own."""
    rows: float = 0.0
    """What this step has cost so far, in rows run through the whole model."""

    @property
    def layers(self) -> int:
        """The model's depth."""
        return self._model.geometry.layers

    def attention(self, layer: int) -> Tensor:
        """[tokens]: this token's attention to each at a layer, averaged over the heads. It runs that far."""
        model, slots, seen = self._model, self._slots, list[Tensor]()
        check_layers(model, [layer])
        layout = RowLayout([torch.tensor([len(slots) - 1])], [slots])

        def attend(at: int, queries: Tensor, fresh: KV) -> Tensor | None:
            stored = self._pool(at)
            if at == layer:
                keys = model.traits[at].expand(stored.rows(slots[sent(model, self.positions)])).keys
                seen.append(attention_received(queries, keys, model.scale))
                return None
            stored.write(slots[-1:], fresh)
            return attention(model, at, queries, stored, layout)

        model.run(sent(model, torch.tensor([self.token])), layout.positions, attend)
        self.rows += layer / model.geometry.layers
        return model.mean_over_ranks(seen[0]).cpu()
