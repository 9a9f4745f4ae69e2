"""A checksum of gradients, by which ranks find out whether they still have the same ones."""

from __future__ import annotations

import torch
from torch import Tensor

# A prime, so that the same element of two rows rarely lands in the same column.
_COLUMNS = 1021
_WORDS = {1: torch.int8, 2: torch.int16}


def checksum(grads: list[Tensor]) -> int:
    """Sums the bits as integers, so the result does not depend on the order of the additions."""
    parts = [part for grad in grads for part in _dense_parts(grad.detach())]
    sums = [_column_sums(part).to(parts[0].device, torch.int32) for part in parts]
    return hash(tuple(_column_sums(torch.cat(sums)).tolist())) if sums else 0


def _dense_parts(grad: Tensor) -> list[Tensor]:
    if not grad.is_sparse:
        return [grad]
    merged = grad.coalesce()
    return [merged.indices(), merged.values()]


def _column_sums(tensor: Tensor) -> Tensor:
    word = _WORDS.get(tensor.element_size(), torch.int32)
    words = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    words = words.view(word) if len(words) else words.new_empty(0, dtype=word)
    whole = len(words) - len(words) % _COLUMNS
    return torch.cat([words[:whole].view(-1, _COLUMNS).sum(0, dtype=word), words[whole:]])
