"""Each result goes into the next call, and prints briefly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import random_model, random_tokens

import jaxattn
from jaxattn.probes import Scores
from jaxattn.settings import traced_numbers, with_numbers


def test_a_runs_examples_go_into_a_probe_and_its_result_into_a_plot(run):
    found = Scores()(run.model(300, 1), run.member_task(1), run.examples)
    recorded = run.metrics.sel(member=1, step=300)
    np.testing.assert_allclose(jaxattn.as_dataset(found).symbolic, recorded.symbolic, atol=1e-4)
    (image,) = jaxattn.report.plot_map(found["positional"]).axes[0].images
    np.testing.assert_array_equal(image.get_array(), found["positional"].values)


def test_a_model_takes_a_runs_examples(run):
    said = jax.jit(lambda model: model(run.examples).logits[:, -1].argmax(-1))(run.model(300, 1))
    accuracy = np.mean(said == run.examples.answer[:, 0])
    assert accuracy == pytest.approx(float(run.metrics.accuracy.sel(member=1, step=300)))


def test_models_pass_through_jit_and_vmap_with_their_edits():
    tokens, traces = random_tokens(), []
    models = [
        random_model(seed=seed, layers=1).with_edits(jaxattn.Edit("layer_0.value", float(seed)))
        for seed in (1, 2)
    ]
    models[1] = jaxattn.Model(
        models[1].architecture, models[0].signature, models[1].params, models[1].edits
    )

    @jax.jit
    def logits(model):
        traces.append(model)
        return model(tokens).logits

    each = list(map(logits, models))
    assert len(traces) == 1 and not np.allclose(*each)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    np.testing.assert_allclose(jax.vmap(logits)(stacked), each, atol=1e-5)


def test_a_model_whose_settings_are_traced_is_a_pytree_too():
    model, tokens = random_model(layers=1), random_tokens()
    logits = jax.jit(lambda model: model(tokens).logits)

    def at(numbers):
        architecture = with_numbers(model.architecture, numbers)
        return logits(jaxattn.Model(architecture, model.signature, model.params))

    for wrapper in (lambda x: at(x), lambda x: at(x)):  # A second trace meets the first's tracers.
        found = jax.jit(wrapper)(traced_numbers(model.architecture))
        np.testing.assert_allclose(found, logits(model), atol=1e-5)


def test_results_print_briefly_and_show_as_tables(run):
    model, timelines = run.model(0, 0), run.phases()
    output = jax.eval_shape(model, run.examples.tokens[:2])
    labelled = jaxattn.Labelled(np.arange(6).reshape(3, 2), ["layer", "head"])
    assert isinstance(timelines[0], jaxattn.Timeline) and isinstance(output, jaxattn.Output)
    assert len(repr(timelines).splitlines()) == 3
    cells = {"transition_step": run, "readout.kernel": model, "layer_0.pattern": output}
    cells |= {"start_interval": timelines[0], timelines[2].outcome: timelines, "<td>5": labelled}
    for cell, shown in cells.items():
        assert max(map(len, repr(shown).splitlines() + str(shown).splitlines())) < 200
        assert cell in shown._repr_html_() and "<table" in shown._repr_html_()


def test_text_in_a_table_stays_text():
    timeline = jaxattn.Timeline(member=0, settings={"<i>": "<script>"}, outcome="pending")
    labelled = jaxattn.Labelled(np.zeros(1), ["<i>"], {"<i>": ["<script>"]})
    for shown in (timeline, labelled):
        page = shown._repr_html_()
        assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page
