"""Scores and patching in PyTorch, done literally: by running layers or the model again."""

import itertools

import torch
from jaxtyping import Float, Int
from torch import Tensor

from benchmarking.peer_model import Peer

_EXAMPLES_AT_ONCE = 8  # With all their swaps. More outgrows the cache, and is slower.


@torch.inference_mode()
def scores(
    model: Peer, tokens: Int[Tensor, "batch length *part"], temperature: float
) -> Float[Tensor, "score layer head"]:
    """Positional and symbolic. A rerun computes only the last query's attention."""
    last = tokens.shape[1] - 1
    pairs = torch.tensor(list(itertools.combinations(range(last), 2)))
    orders = torch.arange(last + 1).repeat(len(pairs), 1).scatter(1, pairs, pairs.flip(1))
    hidden, turns, found = model.embedded(tokens), model.turns(last + 1), []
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

    before, effects = difference(model(clean[0])), torch.zeros(len(sites), model.layers[0].heads)
    for layer, head in itertools.product(*map(range, effects.shape)):

        def patch(_: object, __: object, heads: Tensor, at: tuple = (layer, head)) -> None:
            heads[:, at[1]] = kept[at[0]][:, at[1]]

        with sites[layer].register_forward_hook(patch):
            effects[layer, head] = difference(model(clean[0])) - before
    return effects
