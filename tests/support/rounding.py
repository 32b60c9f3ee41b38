"""Kernels whose rounding depends on the rest of a batch."""

import torch

from sottovoce.methods import batch_slots, batches, site_gradients


def rounding_by(moves, monkeypatch, part="windows", by=2.0**-22):
    """Make a batch move the last bits of its own input, on every machine, as real kernels may."""
    real = batches.stacked

    def stacked(rows):
        batch = real(rows)
        return batch | {part: batch[part] + by * moves(batch[part])}

    monkeypatch.setattr(site_gradients, "_TRIED_BATCH_SLOTS", {})
    for module in (batches, batch_slots):
        monkeypatch.setattr(module, "stacked", stacked)


def shape_and_slot(windows):
    return (len(windows) - 1 + torch.arange(len(windows))).view(-1, *[1] * (windows.ndim - 1))
