"""The peer with our own best trick: the batch as the last axis. Keys and values share a product."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from benchmarking.peer_model import Layer, Peer

Hidden = Float[Tensor, "width length batch"]


class BatchLastPeer(Peer):
    def forward(self, tokens: Int[Tensor, "batch length *part"]) -> Float[Tensor, "batch output"]:
        length = tokens.shape[1]
        table = self.tokens.weight
        turns = self.turns(length).T[..., None]
        if self.is_bare:
            return self._of_tokens(tokens.T.contiguous(), turns)
        parts = tokens.reshape(len(tokens), length, -1).permute(2, 1, 0)
        counts = (parts[:, None] == torch.arange(len(table))[:, None, None]).sum(
            0, dtype=table.dtype
        )
        hidden = _project(table.T, counts)
        for layer in self.layers:
            first = length - 1 if layer is self.layers[-1] else 0
            normed = _normed(layer.attention_norm, hidden)
            both = _project(torch.cat([layer.key.weight, layer.value.weight]), normed)
            keys, values = both.unflatten(0, (2, layer.heads, -1))
            queries = _project(layer.query.weight, normed[:, first:]).unflatten(
                0, (layer.heads, -1)
            )
            heads = (_pattern(layer, queries, keys, turns)[:, None] * values[:, :, None]).sum(3)
            hidden = hidden[:, first:] + _project(layer.output.weight, heads.flatten(0, 1))
        return (self.readout.weight @ _normed(self.final_norm, hidden)[:, 0]).T

    def _of_tokens(self, tokens: Int[Tensor, "length batch"], turns: Tensor) -> Tensor:
        (layer,) = self.layers
        table = self.tokens.weight
        queries = layer.query(table).T[:, tokens[-1:]]
        keys = layer.key(table).T[:, tokens]
        pattern = _pattern(layer, queries[None], keys[None], turns)[0, 0]
        totals = pattern.new_zeros(len(table), tokens.shape[1]).scatter_add(0, tokens, pattern)
        return self.readout(layer.output(totals.T @ layer.value(table)))


def _project(weights: Float[Tensor, "out width"], hidden: Hidden) -> Tensor:
    return (weights @ hidden.flatten(1)).unflatten(1, hidden.shape[1:])


def _normed(norm: nn.Module, hidden: Hidden) -> Hidden:
    return hidden * (hidden.square().mean(0) + norm.eps).rsqrt() * norm.weight[:, None, None]


def _pattern(
    layer: Layer, queries: Tensor, keys: Float[Tensor, "head feature length batch"], turns: Tensor
) -> Float[Tensor, "head query key batch"]:
    def rotated(vectors: Tensor) -> Tensor:
        own = turns[:, -vectors.shape[2] :]
        (first, second) = vectors.chunk(2, dim=1)
        cos = own.cos()
        sin = own.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=1)

    logits = (rotated(queries)[:, :, :, None] * rotated(keys)[:, :, None]).sum(1)
    at = torch.arange(keys.shape[2])
    is_hidden = (at[-queries.shape[2] :, None] - at < layer.nearest)[..., None]
    return (logits * keys.shape[1] ** -0.5).masked_fill(is_hidden, -torch.inf).softmax(dim=2)
