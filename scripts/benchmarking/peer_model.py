"""The presets' transformer in PyTorch, with the same weights and the same shortcuts as ours."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional


def rotated(
    vectors: Float[Tensor, "batch head length feature"], turns: Float[Tensor, "length plane"]
) -> Float[Tensor, "batch head length feature"]:
    (first, second) = vectors.chunk(2, dim=-1)
    cos = turns.cos()
    sin = turns.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def norm(settings: Mapping[str, Any]) -> nn.Module:
    is_rms = settings["norm"] == "rms"
    return nn.RMSNorm(settings["width"], settings["norm_epsilon"]) if is_rms else nn.Identity()


class Layer(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        width = settings["width"]
        self.heads = settings["heads"]
        self.residual = settings["residual"]
        self.nearest = 0 if settings["attend_to_self"] else 1
        joined = self.heads * (settings["query_key_width"] or width // self.heads)
        self.attention_norm = norm(settings)
        self.query, self.key = (nn.Linear(width, joined, bias=False) for _ in range(2))
        self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.head_output = nn.Identity()  # For hooks.

    def pattern(
        self,
        normed: Float[Tensor, "batch length width"],
        turns: Float[Tensor, "length plane"],
        first: int,
    ) -> Float[Tensor, "batch head query key"]:
        """The attention of the queries from `first` on."""
        return self._pattern(self.query(normed[:, first:]), self.key(normed), turns)

    def _pattern(self, queries: Tensor, keys: Tensor, turns: Tensor) -> Tensor:
        first = len(turns) - queries.shape[1]
        at = torch.arange(len(turns))
        queries = rotated(self._split(queries), turns[first:])
        keys = rotated(self._split(keys), turns)
        logits = queries @ keys.mT * queries.shape[-1] ** -0.5
        return logits.masked_fill(at[first:, None] - at < self.nearest, -torch.inf).softmax(dim=-1)

    def forward(
        self,
        hidden: Float[Tensor, "batch length width"],
        turns: Float[Tensor, "length plane"],
        first: int,
    ) -> Float[Tensor, "batch query width"]:
        normed = self.attention_norm(hidden)
        heads = self.head_output(
            self.pattern(normed, turns, first) @ self._split(self.value(normed))
        )
        attended = self.output(heads.transpose(1, 2).flatten(2))
        return hidden[:, first:] + attended if self.residual else attended

    def of_tokens(
        self,
        table: Float[Tensor, "token width"],
        tokens: Int[Tensor, "batch length"],
        turns: Float[Tensor, "length plane"],
    ) -> Float[Tensor, "batch width"]:
        """One head without norm or residual, at the last query. Each token is projected once."""
        queries = functional.embedding(tokens[:, -1:], self.query(table))
        pattern = self._pattern(queries, functional.embedding(tokens, self.key(table)), turns)
        totals = pattern.new_zeros(len(tokens), len(table)).scatter_add(1, tokens, pattern[:, 0, 0])
        return self.output(totals @ self.value(table))

    def _split(self, joined: Float[Tensor, "batch length joined"]) -> Float[Tensor, "..."]:
        return joined.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class Peer(nn.Module):
    """`settings` is a member's `model` section, and `params` are its weights by dotted name."""

    def __init__(self, settings: Mapping[str, Any], params: Mapping[str, Any], angles: Any) -> None:
        super().__init__()
        self.tokens = nn.Embedding(*params["tokens.embedding"].shape)
        self.layers = nn.ModuleList(Layer(settings) for _ in range(settings["layers"]))
        self.final_norm = norm(settings)
        self.readout = nn.Linear(*params["readout.kernel"].shape, bias=False)
        self.is_bare = settings["norm"] == "none"  # As the preset `index` is.
        self.load_state_dict(converted(params))
        self.register_buffer("angles", torch.tensor(angles), persistent=False)

    def embedded(self, tokens: Int[Tensor, "batch length *part"]) -> Float[Tensor, "..."]:
        return self.tokens(tokens) if tokens.ndim == 2 else self.tokens(tokens).sum(dim=2)

    def turns(self, length: int) -> Float[Tensor, "length plane"]:
        return torch.arange(length)[:, None] * self.angles

    def forward(self, tokens: Int[Tensor, "batch length *part"]) -> Float[Tensor, "batch output"]:
        """The last position's logits. The last layer computes no other query."""
        if self.is_bare:
            (layer,) = self.layers
            turns = self.turns(tokens.shape[1])
            return self.readout(layer.of_tokens(self.tokens.weight, tokens, turns))
        hidden = self.embedded(tokens)
        length = tokens.shape[1]
        turns = self.turns(length)
        for layer in self.layers:
            hidden = layer(hidden, turns, length - 1 if layer is self.layers[-1] else 0)
        return self.readout(self.final_norm(hidden[:, 0]))


def converted(params: Mapping[str, Any]) -> dict[str, Tensor]:
    """Our weights or gradients, under PyTorch's names."""

    def name_of(ours: str) -> str:
        module = ours.replace("layer_", "layers.").replace("attention.", "").rpartition(".")[0]
        return f"{module}.weight"

    return {
        name_of(name): torch.tensor(array.T if name.endswith("kernel") else array)
        for name, array in params.items()
    }


def loss_of(model: Any, tokens: Tensor, answer: Int[Tensor, " batch"]) -> Float[Tensor, ""]:
    return functional.cross_entropy(model(tokens), answer)
