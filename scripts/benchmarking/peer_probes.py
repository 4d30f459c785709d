"""Scores, patching and edges in PyTorch, done literally: by running layers or the model again."""

import itertools
from contextlib import ExitStack

import torch
from jaxtyping import Float, Int
from torch import Tensor

from benchmarking.peer_model import Layer, Peer

_EXAMPLES_AT_ONCE = 8  # With all their swaps. More outgrows the cache, and is slower.


@torch.inference_mode()
def scores(
    model: Peer, tokens: Int[Tensor, "batch length *part"], temperature: float
) -> Float[Tensor, "score layer head"]:
    """Positional and symbolic. A rerun computes only the last query's attention."""
    last = tokens.shape[1] - 1
    pairs = torch.tensor(list(itertools.combinations(range(last), 2)))
    orders = torch.arange(last + 1).repeat(len(pairs), 1).scatter(1, pairs, pairs.flip(1))
    hidden = model.embedded(tokens)
    turns = model.turns(last + 1)
    found = []
    for layer in model.layers:
        each = []
        for normed in layer.attention_norm(hidden).split(_EXAMPLES_AT_ONCE):
            before = layer.pattern(normed, turns, last)[:, :, 0, pairs]
            reruns = layer.pattern(normed[:, orders].flatten(0, 1), turns, last)[:, :, 0]
            reruns = reruns.unflatten(0, (len(normed), -1)).transpose(1, 2)
            after = reruns.gather(-1, pairs.expand_as(before))
            weights = ((before[..., 0] - before[..., 1]).abs() / temperature).softmax(dim=-1)
            cosines = [
                torch.cosine_similarity(after, v, -1, 1e-30) for v in (before, before.flip(-1))
            ]
            each.append((torch.stack(cosines) * weights).sum(dim=-1))
        found.append(torch.cat(each, dim=1).mean(dim=1))
        if layer is not model.layers[-1]:
            hidden = layer(hidden, turns, 0)
    return torch.stack(found, dim=1)


@torch.inference_mode()
def patch_map(
    model: Peer, clean: tuple[Tensor, Tensor], changed: tuple[Tensor, Tensor]
) -> Float[Tensor, "layer head"]:
    """Each head's effect on the logit difference. `clean` and `changed` are tokens and answers."""

    def difference(logits: Tensor) -> Tensor:
        return (logits.gather(1, changed[1]) - logits.gather(1, clean[1])).mean()

    kept: list[Tensor] = []
    sites = [layer.head_output for layer in model.layers]
    hooks = [site.register_forward_hook(lambda _, __, heads: kept.append(heads)) for site in sites]
    model(changed[0])
    for hook in hooks:
        hook.remove()

    before = difference(model(clean[0]))
    effects = torch.zeros(len(sites), model.layers[0].heads)
    for layer, head in itertools.product(*map(range, effects.shape)):

        def patch(_: object, __: object, heads: Tensor, at: tuple = (layer, head)) -> None:
            heads[:, at[1]] = kept[at[0]][:, at[1]]

        with sites[layer].register_forward_hook(patch):
            effects[layer, head] = difference(model(clean[0])) - before
    return effects


@torch.inference_mode()
def edge_map(
    model: Peer, clean: tuple[Tensor, Tensor], changed: tuple[Tensor, Tensor]
) -> Float[Tensor, "source target"]:
    """Each edge's exact effect, from a forward pass for each. It is NaN where there is no edge."""

    def difference() -> Tensor:
        logits = model(clean[0])
        return (logits.gather(1, changed[1]) - logits.gather(1, clean[1])).mean()

    (inputs, written), (_, others) = (_streams(model, one[0]) for one in (clean, changed))
    changes = list(map(torch.sub, others, written))
    heads = model.layers[0].heads
    targets = list(itertools.product(range(len(inputs)), ("query", "key", "value"), range(heads)))
    before = difference()
    effects = torch.full((len(changes), len(targets) + 1), torch.nan)
    for target, (at, part, head) in enumerate(targets):
        layer = model.layers[at]
        linear = getattr(model.layers[at], part)
        for source, change in enumerate(changes[: 1 + at * heads]):
            stream = inputs[at] + change
            weights = linear.weight.chunk(heads)[head]

            def patch(
                _: object, __: object, out: Tensor, own: tuple = (layer, stream, weights, head)
            ) -> None:
                normed = own[0].attention_norm(own[1][:, -out.shape[1] :])
                out.chunk(heads, dim=-1)[own[3]].copy_(normed @ own[2].T)

            with linear.register_forward_hook(patch):
                effects[source, target] = difference() - before
    for source, change in enumerate(changes):
        with model.final_norm.register_forward_pre_hook(lambda _, x, c=change: x[0] + c[:, -1]):
            effects[source, -1] = difference() - before
    return effects


def _streams(model: Peer, tokens: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Each layer's input, and what the embedding and each head write."""
    inputs: list[Tensor] = []
    written = [model.embedded(tokens)]
    with ExitStack() as hooks:
        for layer in model.layers:

            def keep(_: object, __: object, heads: Tensor, own: Layer = layer) -> None:
                written.extend(
                    heads.transpose(0, 1) @ own.output.weight.T.unflatten(0, (own.heads, 1, -1))
                )

            hooks.enter_context(layer.head_output.register_forward_hook(keep))
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: inputs.append(x[0])))
        model(tokens)
    return inputs, written
