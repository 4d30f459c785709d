"""Edges, the logit lens and heads' weights, against a plain interpreter and hand-built heads."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import mostly_slow

import jaxattn
from jaxattn import Edit, InputError, as_dataset, probes
from jaxattn.positions import APE, NoEncoding, RoPE
from jaxattn.probes.circuits.pairing import Paired
from jaxattn.training.step.batches import signature_of

TASK = jaxattn.tasks.Recall(pairs=3, items=5, labels=4)
EXAMPLES = jax.jit(lambda: TASK.batch(jax.random.key(0), 12))()
ONE_LAYER = {"layers": 1, "mlp_width": 6}
WIRING = {
    ("embedding", "L0H0.value"),
    ("L0H0", "L1H1.key"),
    ("L1H1", "readout"),
}
VARIANTS = [
    {"mlp_width": 6, "norm": "layer", "attention_bias": True, "mlp_bias": True, "key_heads": 1},
    {"mlp_width": 6, "block": "parallel", "position": APE(), "readout_bias": True},
    {"mlp_width": 6, "residual": False, "norm": "none"},
]
AS_OLMO = {"input_norms": False, "query_key_norm": "layer", "key_heads": 1}


def measured(probe, model, examples=EXAMPLES, task=TASK):
    return as_dataset(jax.jit(lambda: probe(model, task, examples))())


def random_model(**settings):
    plain = {"layers": 2, "heads": 2, "width": 8, "activation": "relu", "position": NoEncoding()}
    architecture = jaxattn.Transformer(**plain | settings)
    noise = np.random.default_rng(0)
    model = jax.jit(
        lambda: jaxattn.Model.init(architecture, signature_of(TASK), jax.random.key(0))
    )()
    return jax.tree.map(lambda x: np.float32(x + 0.2 * noise.normal(size=x.shape)), model)


def interpret(model, tokens, patched=(), others=None):
    """The logits and each source's output. Each target adds up its own copy of the stream."""
    settings = model.architecture
    params = jax.tree.map(np.float64, model.params)

    def norm(x, weights):
        if settings.norm == "none":
            return x
        if settings.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)
        return x * weights["scale"] + weights.get("bias", 0)

    def dense(x, weights):
        return x @ weights["kernel"] + weights.get("bias", 0)

    def read(target, stream):
        return sum((others if (source, target) in patched else out)[source] for source in stream)

    def project(layer, part, head, inputs):
        normed = norm(inputs, layer.get("attention_norm"))
        return dense(normed, layer["attention"][part])[..., 4 * head : 4 * head + 4]

    positions = params["position"]["table"][: tokens.shape[1]] if "position" in params else 0
    out = {"embedding": params["tokens"]["embedding"][tokens] + positions}
    stream = ["embedding"]
    for n in range(settings.layers):
        layer = params[f"layer_{n}"]
        output = layer["attention"]["output"]
        inputs = stream
        stream = list(inputs) if settings.residual else []
        for h in range(settings.heads):
            shared = h * (settings.key_heads or settings.heads) // settings.heads
            queries = project(layer, "query", h, read(f"L{n}H{h}.query", inputs))
            keys = project(layer, "key", shared, read(f"L{n}H{h}.key", inputs))
            values = project(layer, "value", shared, read(f"L{n}H{h}.value", inputs))
            weights = np.tril(np.exp(queries @ keys.swapaxes(1, 2) / 2))
            mixed = weights / weights.sum(-1, keepdims=True) @ values
            out[f"L{n}H{h}"] = mixed @ output["kernel"][4 * h : 4 * h + 4]
            stream.append(f"L{n}H{h}")
        out[f"bias {n}"] = output.get("bias", 0)
        stream.append(f"bias {n}")
        if settings.block == "parallel":
            normed = norm(read(f"L{n}MLP", inputs), layer.get("attention_norm"))
        else:
            normed = norm(read(f"L{n}MLP", stream), layer.get("mlp_norm"))
        hidden = np.maximum(dense(normed, layer["mlp_in"]), 0)
        out[f"L{n}MLP"] = dense(hidden, layer["mlp_out"])
        stream.append(f"L{n}MLP")
    final = norm(read("readout", stream), params.get("final_norm"))
    return dense(final, params["readout"])[:, -1], out


def induction_circuit():
    return jaxattn.theory.induction_circuit(TASK)


def edges_of(values):
    return values.to_series().dropna().to_dict()


@pytest.mark.parametrize("settings", mostly_slow(VARIANTS))
def test_exact_effects_are_those_of_a_plain_loop(settings):
    model = random_model(**settings)
    found = measured(probes.Edges(method="exact", counterfactual="other_example"), model)
    tokens = np.asarray(EXAMPLES.tokens)
    answers = np.asarray(EXAMPLES.answer[:, 0])
    rows = np.arange(len(tokens))
    new = np.roll(answers, -1)
    others = interpret(model, np.roll(tokens, -1, axis=0))[1]

    def metric(*patched):
        logits = interpret(model, tokens, patched, others)[0]
        return (logits[rows, new] - logits[rows, answers])[new != answers].mean()

    effects = edges_of(found.edge_effect)
    for edge in np.ndindex(found.edge_effect.shape):
        edge = found.source.values[edge[0]], found.target.values[edge[1]]
        assert effects.get(edge, 0) == pytest.approx(metric(edge) - metric(), abs=2e-5), edge
    assert found.edge_gap == pytest.approx(metric(*effects) - metric(), abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [VARIANTS[0], {"output_norms": True, "position": RoPE()}, AS_OLMO]
)
def test_attributions_that_leave_the_embedding_add_up_to_the_gap(settings):
    """That is the completeness of integrated gradients, which needs every path's gradient."""
    found = measured(probes.Edges(points=400), random_model(**settings, activation="gelu"))
    assert found.edge_effect.sel(source="embedding").sum() == pytest.approx(
        found.edge_gap.item(), rel=0.02
    )
    assert found.edge_gap_estimate == pytest.approx(found.edge_gap.item(), rel=0.02)


def sharpened(model, factor):
    """With sharp attention, most of the change comes within a short part of the way."""
    params = jax.tree.map(np.array, model.params)
    params["layer_0"]["attention"]["query"]["kernel"] *= factor
    return model.with_params(params)


def test_attribution_takes_points_until_the_totals_agree():
    model = random_model(**ONE_LAYER)
    models = jax.tree.map(lambda *each: np.stack(each), sharpened(model, 0), sharpened(model, 30))

    def attributed(**settings):
        probe = probes.Edges(counterfactual="other_example", **settings)
        found = jax.jit(jax.vmap(lambda model: probe(model, TASK, EXAMPLES[:2])))(models)
        return {name: np.asarray(result.values) for name, result in found.items()}

    found = attributed()
    assert found["edge_points"][0] < found["edge_points"][1]
    others = interpret(sharpened(model, 30), np.asarray(EXAMPLES.tokens[:2]))[0]
    first, second = np.asarray(EXAMPLES.answer[:2, 0])
    leads = others[:, second] - others[:, first]
    assert found["edge_gap_estimate"][1] == pytest.approx(leads[1] - leads[0], rel=0.02)
    at_once = attributed(points=int(found["edge_points"][1]))
    np.testing.assert_allclose(found["edge_effect"][1], at_once["edge_effect"][1], atol=1e-4)


@pytest.mark.slow
def test_attribution_that_never_agrees_gives_no_effects():
    class Stepped(probes.Edges):
        def per_example(self, task, logits, examples, targets):
            return jnp.sign(super().per_example(task, logits, examples, targets))

    found = measured(Stepped(), induction_circuit())
    assert found.edge_gap == 2 and found.edge_gap_estimate == 0
    assert found.edge_points == 729 and found.edge_effect.isnull().all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["head", "layer"])
def test_a_norm_on_keys_comes_after_their_patch_and_into_the_qk_circuit(kind):
    model = random_model(query_key_norm=kind, layers=1, heads=1, norm="none")
    found = measured(probes.Edges(method="exact", counterfactual="other_example"), model)
    patched = measured(probes.Patch(site="key", counterfactual="other_example"), model)
    effect = found.edge_effect.sel(source="embedding", target="L0H0.key")
    assert effect == pytest.approx(patched.patch_effect.item(), abs=1e-5)
    seen = jax.device_get(jax.jit(model)(EXAMPLES.tokens[0]).activations)
    inputs = seen["layer_0.input"]
    qk = measured(probes.HeadWeights(), model).qk_circuit[0, 0, 0]
    query_scale = np.sqrt((seen["layer_0.raw_query"] ** 2).mean(-1))
    key_scale = np.sqrt((seen["layer_0.raw_key"] ** 2).mean(-1))
    logits = inputs @ qk.values @ inputs.T / (query_scale * key_scale.T)
    np.testing.assert_allclose(logits, seen["layer_0.logits"][0], atol=1e-4)


def test_both_methods_and_the_search_find_the_wiring_of_hand_built_heads():
    model = induction_circuit()
    exact = probes.Edges(method="exact")
    found = measured(probes.Circuit(), model)
    for results in (found, measured(exact, model)):
        effects = edges_of(results.edge_effect)
        assert set(sorted(effects, key=effects.get)[-3:]) == WIRING
    assert {edge for edge, kept in edges_of(found.in_circuit).items() if kept} == WIRING
    assert found.circuit_size == 3 and found.circuit_accuracy == found.model_accuracy == 1
    assert found.circuit_faithfulness > 0.99 and found.random_faithfulness < 0.1


class Routed(jaxattn.tasks.Recall):
    """Its counterfactual exchanges two items, or changes the query, as the example's `way` says."""

    def counterfactuals(self, example, key):
        kinds = super().counterfactuals(example, key)
        choose = partial(jnp.where, example.strata["way"])
        return {"routed": jax.tree.map(choose, kinds["query"], kinds["items"])}


def test_a_circuit_is_tested_on_examples_that_did_not_choose_it():
    examples = replace(EXAMPLES, strata={"way": jnp.arange(12) % 2})
    probe = probes.Circuit(method="exact", draws=1)
    found = measured(probe, induction_circuit(), examples, Routed(**dict(TASK)))
    # The items' path has no edge into a query, so it keeps nothing where the query changes.
    assert {edge for edge, kept in edges_of(found.in_circuit).items() if kept} == WIRING
    assert found.circuit_examples == 6 and found.model_accuracy == 1
    assert found.circuit_faithfulness == pytest.approx(0, abs=0.01)
    assert found.circuit_accuracy == 0


def test_the_halves_share_no_input():
    examples = EXAMPLES[:11]
    halves = jax.jit(
        lambda: Paired.of(TASK, examples, "other_example").halves(TASK, "other_example")
    )()
    inputs = [
        {tuple(row) for batch in half for row in batch.tokens[half.counts].tolist()}
        for half in halves
    ]
    assert min(map(len, inputs)) >= 4 and not inputs[0] & inputs[1]


@pytest.mark.slow
def test_an_untrained_model_has_no_circuit():
    found = measured(probes.Circuit(counterfactual="other_example"), random_model(**ONE_LAYER))
    assert not found.in_circuit.any() and found.edge_effect.notnull().any()
    for name in ("circuit_size", "circuit_faithfulness", "random_faithfulness"):
        assert found[name].isnull(), name


@pytest.mark.slow
def test_a_single_pair_chooses_a_circuit_and_cannot_test_it():
    found = measured(probes.Circuit(), induction_circuit(), EXAMPLES[:1])
    assert {edge for edge, kept in edges_of(found.in_circuit).items() if kept} == WIRING
    assert found.circuit_examples == 0 and found.circuit_faithfulness.isnull()


def test_a_change_of_the_query_goes_through_the_query_edge_alone():
    found = measured(probes.Circuit(counterfactual="query", prune=False), induction_circuit())
    kept = {edge for edge, kept in edges_of(found.in_circuit).items() if kept}
    assert kept == {("embedding", "L1H1.query"), ("L1H1", "readout")}


def test_ablating_an_edge_of_the_circuit_breaks_it_and_another_does_not():
    def accuracy(*edges):
        found = measured(probes.AblateEdges(edges=edges), induction_circuit())
        assert found.intact_accuracy == 1
        return found.ablated_accuracy

    assert accuracy(("L0H0", "L1H1.key")) < 0.7 and accuracy(("L0H0", "L1H1.query")) == 1
    with pytest.raises(InputError, match=r"L0H0.key does not read L1H1"):
        accuracy(("L1H1", "L0H0.key"))
    with pytest.raises(InputError, match="no part 'L2H0'"):
        accuracy(("L2H0", "readout"))
    with pytest.raises(InputError, match="two examples or more"):
        measured(probes.AblateEdges(edges=[("L1H1", "readout")]), induction_circuit(), EXAMPLES[:1])


def test_edges_see_a_models_edits_and_refuse_those_that_hide_the_sources():
    model = induction_circuit()
    blind = measured(probes.Edges(), model.with_edits(Edit("layer_1.key", 0.0)))
    assert blind.edge_effect.sel(source="L0H0", target="L1H1.key") == 0
    with pytest.raises(InputError, match="no sum of what heads"):
        measured(probes.Edges(), model.with_edits(Edit("layer_0.output", 0.0)))
    with pytest.raises(InputError, match="only the built-in transformer"):
        measured(probes.Edges(), replace(model, architecture=jaxattn.PairBlock()))


@pytest.mark.slow
@pytest.mark.parametrize("settings", VARIANTS[:2])
def test_the_lens_and_the_contributions_are_those_of_the_formula(settings):
    model = random_model(**settings)
    found = measured(probes.LogitLens(), model)
    logits, out = interpret(model, EXAMPLES.tokens)
    rows = np.arange(len(EXAMPLES))
    answers = np.asarray(EXAMPLES.answer[:, 0])
    assert found.answer_logit == pytest.approx(
        (logits[rows, answers] - logits.mean(1)).mean(), 1e-4
    )

    def centred(x):
        last = x[:, -1]
        if settings.get("norm") == "layer":
            return last - last.mean(-1, keepdims=True)
        return last

    scale = (centred(sum(out.values())) ** 2).mean(-1, keepdims=True) ** -0.5
    heads = {f"L{n}H{h}": found.head_contribution[n, h] for n, h in np.ndindex(2, 2)}
    others = {"L1MLP": found.mlp_contribution[1], "embedding": found.embedding_contribution}
    for source, contribution in (heads | others).items():
        normed = centred(out[source]) * scale * model.params["final_norm"]["scale"]
        direct = normed @ model.params["readout"]["kernel"]
        leads = direct[rows, answers] - direct.mean(1)
        assert contribution == pytest.approx(leads.mean(), abs=1e-5)
    shorter = replace(model, architecture=model.architecture.model_copy(update={"layers": 1}))
    losses = [measured(probes.Accuracy(), shorter).loss, measured(probes.Accuracy(), model).loss]
    np.testing.assert_allclose(found.lens_loss, losses, rtol=1e-5)


class InPairs(jaxattn.tasks.Recall):
    """Each answer's rival is the next label, but for label 0, which has none."""

    def counterfactuals(self, example, key):
        rival = (example.answer + 1) % self.labels
        return {"pair": replace(example, answer=rival, mask=example.answer > 0)}


def test_the_lens_splits_the_difference_of_a_pairs_answers():
    model = random_model(**ONE_LAYER, norm="none", readout_bias=True)
    found = measured(probes.LogitLens(), model, task=InPairs(**dict(TASK)))
    logits, out = interpret(model, EXAMPLES.tokens)
    answers = np.asarray(EXAMPLES.answer[:, 0])
    rows = np.flatnonzero(answers > 0)

    def difference(by_output):
        return np.mean(by_output[rows, answers[rows]] - by_output[rows, (answers[rows] + 1) % 4])

    readout = model.params["readout"]
    assert found.rival_examples == len(rows) < 12
    assert found.answer_logit == pytest.approx(difference(logits), abs=1e-5)
    heads = [difference(out[f"L0H{head}"][:, -1] @ readout["kernel"]) for head in range(2)]
    np.testing.assert_allclose(found.head_contribution[0], heads, atol=1e-5)
    biases = difference(np.tile(readout["bias"], (12, 1)))
    assert found.bias_contribution == pytest.approx(biases, abs=1e-5)
    assert found.lens_accuracy.item() == pytest.approx(np.mean(logits.argmax(axis=1) == answers))


def test_only_the_induction_head_writes_the_answer():
    found = measured(probes.LogitLens(), induction_circuit())
    np.testing.assert_allclose(found.head_contribution, [[0, 0], [0, 7.5]], atol=0.05)
    assert found.lens_accuracy[0] < 0.6 and found.lens_accuracy[1] == 1


@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_the_circuits_give_the_models_own_logits_and_outputs(norm):
    model = random_model(norm=norm, position=RoPE(base=5), key_heads=1)
    if norm == "layer":
        model.params["layer_1"]["attention_norm"]["bias"] = np.zeros(8, np.float32)
    found = measured(probes.HeadWeights(offsets=(-1, 0, 3)), model)
    seen = jax.device_get(jax.jit(model)(EXAMPLES.tokens[0]).activations)
    inputs = seen["layer_1.input"]
    mean_square = inputs.var(-1) if norm == "layer" else (inputs**2).mean(-1)
    inputs = inputs / np.sqrt(mean_square[:, None])
    qk = found.qk_circuit.sel(layer=1)
    ov = found.ov_circuit.sel(layer=1).values
    for offset in (-1, 0, 3):
        logits = inputs[4] @ qk.sel(offset=offset).values @ inputs[4 - offset]
        np.testing.assert_allclose(logits, seen["layer_1.logits"][:, 4, 4 - offset], atol=1e-4)
    written = seen["layer_1.attention_output"]
    if norm == "layer":
        written = written - written.mean(-1, keepdims=True)
    np.testing.assert_allclose((seen["layer_1.pattern"] @ inputs @ ov).sum(0), written, atol=1e-4)

    np.testing.assert_allclose(found.qk_spectrum[1], np.linalg.svdvals(qk)[..., :4], atol=1e-5)
    np.testing.assert_allclose(found.ov_spectrum[1], np.linalg.svdvals(ov)[..., :4], atol=1e-5)
    first = found.ov_circuit.values[0, 1]
    later = qk.sel(head=0, offset=3).values
    for name, reader in {"query": later, "key": later.T, "value": ov[0]}.items():
        scores = found[f"{name}_composition"].isel(offset=-1, missing_dims="ignore")
        expected = np.linalg.norm(first @ reader) / np.linalg.norm(first) / np.linalg.norm(reader)
        assert scores[0, 1, 1, 0] == pytest.approx(expected, 1e-4)
        assert scores.sel(source_layer=1).isnull().all() and scores.sel(layer=0).isnull().all()


def test_hand_built_heads_compose_through_the_key_and_copy_tokens():
    found = measured(probes.HeadWeights(basis="tokens"), induction_circuit())
    pair = found.sel(source_layer=0, source_head=0, layer=1, head=1, offset=0)
    # Half of the key's squared norm reads the first position, which no head writes.
    assert pair.key_composition == pytest.approx((2 * len(TASK.vocabulary)) ** -0.5, 1e-4)
    assert pair.key_composition > found.random_composition
    assert pair.query_composition < 1e-5 and pair.value_composition < 1e-5
    np.testing.assert_allclose(pair.ov_circuit, 10 * jnp.eye(9, 4), atol=1e-5)
    assert pair.ov_circuit.sel(value_input="y2", written="y2") == 10
