"""Built-ins and the examples pass each suite, and each suite catches the slips that it is for."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from my_lab import AttentionOnAnswer, Largest, Recency
from my_recipe import AttentionEntropy, GuardedLion, Halving, PostNorm
from support import INDEX, train_index

import jaxattn
from jaxattn import InputError
from jaxattn.conformance.own_code import check_own_code
from jaxattn.positions import APE, RoPE
from jaxattn.runs.train import plan
from jaxattn.tasks import CategoryPairs, Copy
from jaxattn.training.optimizers import LBFGS, SGD, AdamW, Muon

COPY = Copy(scale=2, test_scales=(2,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        (jaxattn.check_architecture, (jaxattn.Transformer(layers=1, position="ape"), COPY)),
        (jaxattn.check_architecture, (jaxattn.PairBlock(), CategoryPairs())),
        (jaxattn.check_architecture, (PostNorm(position=APE()), COPY)),
        (jaxattn.check_encoding, (RoPE(),)),
        (jaxattn.check_encoding, (Recency(),)),
        (jaxattn.check_probe, (jaxattn.probes.Scores(),)),
        (jaxattn.check_probe, (AttentionOnAnswer(), Largest())),
        *((jaxattn.check_optimizer, (one(),)) for one in (AdamW, SGD, Muon, LBFGS, GuardedLion)),
        (jaxattn.check_schedule, (Halving(),)),
        (jaxattn.check_penalty, (AttentionEntropy(),)),
    ],
    ids=lambda one: type(one[0]).__name__ if isinstance(one, tuple) else "",
)
def test_what_keeps_its_contract_passes(check, arguments):
    assert check(*arguments) is None


def architecture(body):
    class Module(nn.Module):
        signature: jaxattn.Signature

        @nn.compact
        def __call__(self, tokens, last=None):
            hidden = nn.Embed(self.signature.vocabulary_size, 4)(tokens)
            hidden = body(hidden, self.signature.geometry(4, 1), last)
            return nn.Dense(self.signature.output_size, kernel_init=nn.initializers.zeros)(hidden)

    class Own(jaxattn.Architecture):
        def module(self, signature):
            return Module(signature)

    return Own()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, *_: x - x.mean(axis=0, keepdims=True), "rest of its batch"),
        (lambda x, *_: nn.SelfAttention(1)(x), "sees later tokens"),
        (lambda x, _, last: x[:, :last], "with `last`"),
        (lambda x, *_: jnp.log(x), "not finite"),
        (lambda x, geometry, _: jaxattn.Attention(APE(), geometry)(x), "never added"),
    ],
)
def test_a_faulty_architecture_is_caught(body, message):
    with pytest.raises(InputError, match=message):
        jaxattn.check_architecture(architecture(body), COPY)


def with_positions(declare):
    def body(hidden, geometry, last):
        added = nn.Embed(99, 4)(jnp.arange(hidden.shape[1]))
        hidden += declare("position_embedding", jnp.broadcast_to(added, hidden.shape))
        return jaxattn.Attention(RoPE(), geometry)(jaxattn.site("layer_0.input", hidden))

    return architecture(body)


def test_an_undeclared_position_embedding_is_refused(tmp_path):
    jaxattn.check_architecture(with_positions(jaxattn.site))
    settings = {"task": COPY, "model": with_positions(lambda name, added: added)}
    with pytest.raises(InputError, match="declares no position embedding"):
        jaxattn.train(settings, out=tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


class Learnt(jaxattn.Encoding):
    kept_as: str

    def init_bias(self, key, geometry):
        return {self.kept_as: jnp.ones((1, geometry.heads)), "shared": jnp.ones(2)}

    def bias(self, params, queries, pairs, geometry):
        slopes = params[self.kept_as] * params["shared"].sum()
        return slopes[:, :, None, None] * pairs.key[:, None]


@pytest.mark.parametrize(
    "freezing",
    [{"model.frozen_heads": [[0, 0]]}, {"train.steering": [{"name": "freeze", "heads": [[0, 0]]}]}],
)
def test_a_head_that_cannot_be_frozen_whole_is_refused(freezing, tmp_path):
    check_own_code(plan(INDEX, freezing | {"model.position": Learnt(kept_as="table")}, tmp_path))
    check_own_code(plan(INDEX, {"model.position": Learnt(kept_as="slopes")}, tmp_path))
    with pytest.raises(InputError, match="'slopes' has values for each head"):
        train_index(tmp_path, freezing | {"model.position": Learnt(kept_as="slopes")})


def test_a_step_that_goes_by_the_objective_is_refused_a_clipped_gradient(tmp_path):
    changes = {"train.optimizer": optimizer(optax.polyak_sgd), "train.weight_decay": 0}
    with pytest.raises(InputError, match=r"train\.clip_norm=null"):
        train_index(tmp_path, changes)
    check_own_code(plan(INDEX, changes | {"train.clip_norm": None}, tmp_path))


def component(contract, method, function, **fields):
    namespace = {"__module__": __name__, "__annotations__": fields, method: function}
    return type("Mine", (contract,), namespace | dict.fromkeys(fields, 1.0))()


def optimizer(build):
    return component(jaxattn.Optimizer, "build", lambda self, rate, decay: build(rate))


def schedule(factor):
    return component(jaxattn.Schedule, "build", lambda self: factor)


def penalty(value):
    return component(
        jaxattn.Penalty, "value", lambda self, model, seen, *_: value(seen["layer_0.pattern"])
    )


COUNTING = optax.GradientTransformation(lambda _: 0, lambda g, state, _: (g, state + 0.5))
SLIPS = {
    "not linear": (
        jaxattn.check_encoding,
        lambda: component(jaxattn.Encoding, "rotate", lambda self, x, *_: jnp.tanh(x)),
    ),
    "different results": (
        jaxattn.check_probe,
        lambda: component(
            jaxattn.Probe, "measure", lambda *_: {"x": np.random.default_rng().normal()}
        ),
    ),
    "scale_by_learning_rate": (jaxattn.check_optimizer, lambda: optimizer(optax.scale)),
    "two sets": (
        jaxattn.check_optimizer,
        lambda: optimizer(lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5)),
    ),
    "must return an optax": (jaxattn.check_optimizer, lambda: optimizer(lambda _: None)),
    "from int32": (jaxattn.check_optimizer, lambda: optimizer(lambda _: COUNTING)),
    "needs 0 or more": (jaxattn.check_schedule, lambda: schedule(lambda count: 1 - count / 500)),
    "jnp.where": (jaxattn.check_schedule, lambda: schedule(lambda count: 1 if count < 5 else 0.5)),
    "gradient is not finite": (jaxattn.check_penalty, lambda: penalty(lambda x: jnp.sqrt(x).sum())),
    "gradient is 0": (jaxattn.check_penalty, lambda: penalty(lambda x: (x > 0.5).mean())),
    "one number": (jaxattn.check_penalty, lambda: penalty(lambda x: x)),
    "as in MyPenalty": (jaxattn.check_penalty, lambda: AttentionEntropy),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_caught(message):
    check, make = SLIPS[message]
    with pytest.raises(InputError, match=message):
        check(make())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"train.optimizer": optimizer(optax.sgd)}, "weight_decay=0.01 has no effect"),
        (lambda: {"train.optimizer": optimizer(lambda _: optax.sgd(0.1))}, "learning_rate is NaN"),
        (
            lambda: {
                "train.schedule": schedule(optax.constant_schedule(3e-4)),
                "train.warmup_steps": 100,
            },
            "peaks at 9e-06",
        ),
    ],
)
def test_training_warns_before_it_writes(changes, message, tmp_path):
    with pytest.raises(UserWarning, match=message):  # Warnings are errors here.
        train_index(tmp_path / "run", changes())
    assert not (tmp_path / "run").exists()


def test_training_refuses_a_model_that_sees_its_answers(tmp_path):
    settings = {"task": COPY, "model": architecture(lambda x, *_: nn.SelfAttention(1)(x))}
    with pytest.raises(InputError, match="give its answer away"):
        jaxattn.train(settings, {"evaluate.probes": []}, tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


def test_a_leak_is_caught_between_answers_that_are_not_adjacent():
    class Alternate(jaxattn.Task):
        @property
        def vocabulary(self):
            return list("abcd")

        def sample(self, key):
            tokens = jax.random.randint(key, (7,), 0, 4)
            return jaxattn.Example(tokens[:6], tokens[1:], jnp.arange(6) % 2 == 0)

    reads_ahead = architecture(lambda x, *_: x.at[:, 0].set(x[:, 1]))
    with pytest.raises(InputError, match="sees later tokens"):
        jaxattn.check_architecture(reads_ahead, Alternate())


def test_every_member_of_a_sweep_is_checked(tmp_path):
    class Falling(jaxattn.Schedule):
        slope: jaxattn.Traced[float] = 0.0

        def build(self):
            return lambda count: 1 - self.slope * count

    changes = {"train.schedule": Falling(), "train.warmup_steps": 100}
    with pytest.raises(InputError, match="needs 0 or more"):
        train_index(tmp_path / "run", changes | {"sweep.train.schedule.slope": [0, 0.5]})
    changes = {"train.optimizer": optimizer(optax.sgd), "sweep.train.weight_decay": [0, 0.1]}
    with pytest.raises(UserWarning, match=r"weight_decay=0\.1 has no effect"):
        train_index(tmp_path / "run", changes)


def test_attention_under_remat_gets_the_scale():
    class Hinted(jaxattn.Encoding):
        def bias(self, params, queries, pairs, geometry):
            return (pairs.key * pairs.scale)[:, None] * 1.0

    def body(hidden, geometry, last):
        return nn.remat(jaxattn.Attention)(Hinted(), geometry)(hidden)

    assert jaxattn.check_architecture(architecture(body), COPY) is None
