"""What a probe returns when it is called on a model goes straight into a figure."""

import jax
import numpy as np
import pytest

from jaxattn import InputError, Labelled, probes, report, tasks, theory
from jaxattn.analysis.datasets import as_dataset
from jaxattn.analysis.timeline import Timeline

INDEX = tasks.Index(length=6, symbols=4)
INDUCTION = tasks.PartialInduction(length=6, symbols=4, occurrences=2)
TIMELINE = Timeline(member=0, settings={}, outcome="chance", last_step=2)
BY_SCALE = {
    "accuracy": Labelled(np.float32(0.6), []),
    "accuracy_by_scale": Labelled(np.array([1.0, 0.2]), ["scale"], {"scale": [5, 10]}),
}


def measure(model, task, *wanted):
    """The results of the probes together, from one compilation."""

    def call_each(key):
        examples = task.batch(key, 64)
        return [probe(model, task, examples) for probe in wanted]

    each = jax.jit(call_each)(jax.random.key(0))
    return {name: result for results in each for name, result in results.items()}


@pytest.fixture(scope="module")
def one_plane():
    wanted = probes.Accuracy(), probes.QueriesAndKeys(examples=1), probes.Subspace(rank=2)
    return measure(theory.index_head(INDEX), INDEX, *wanted, probes.PreviousToken())


@pytest.fixture(scope="module")
def two_planes():
    wanted = probes.Scores(), probes.PlaneScores(), probes.QueriesAndKeys(examples=2)
    return measure(theory.partial_induction_head(INDUCTION), INDUCTION, *wanted)


def test_a_map_has_the_values_and_labels_of_one_result():
    values = np.array([[0.1, 0.9], [-0.3, 0.0]])
    effect = Labelled(values, ["layer", "role"], {"role": ["root", "query"]})
    ax = report.plot_map(effect).axes[0]
    np.testing.assert_array_equal(ax.images[0].get_array(), values)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["root", "query"]
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("layer", "role")


def test_a_map_takes_a_lone_result_and_asks_which_of_several(one_plane):
    result = one_plane["previous_token"]
    baseline = one_plane["previous_token_uniform"]
    ax, bar = report.plot_map({"previous_token": result, "previous_token_uniform": baseline}).axes
    np.testing.assert_array_equal(ax.images[0].get_array(), result.values)
    assert bar.get_ylabel() == "previous token"
    with pytest.raises(InputError, match=r"one variable.*Choose from: accuracy, "):
        report.plot_map(one_plane)


def test_a_curve_lies_along_a_labelled_axis(one_plane):
    curves = {"by hand": one_plane["accuracy_by_answer_position"]}
    (line,) = report.plot_curves(curves, "answer_position").axes[0].lines
    assert line.get_label() == "by hand"
    assert line.get_xydata().tolist() == [[position, 1] for position in range(6)]


def test_the_scales_of_one_model_need_no_timelines():
    ax = report.plot_scales(BY_SCALE).axes[0]
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[5, 1.0], [10, 0.2]]]
    assert ax.get_ylabel() == "exact match" and ax.get_legend() is None
    with pytest.raises(InputError, match="list of timelines"):
        report.plot_scales(as_dataset(BY_SCALE).expand_dims(member=[0], step=[0, 2]))


def test_a_head_is_a_dot_at_its_scores(two_planes):
    dots, *_ = report.plot_head_plane(two_planes).axes[0].collections
    scores = [two_planes[name].values.item() for name in ("positional", "symbolic")]
    np.testing.assert_allclose(dots.get_offsets(), [scores])


def test_each_plane_is_drawn_at_its_angle(two_planes):
    lines = report.plot_frequencies(two_planes).axes[0].lines
    for line, name in zip(lines, ("positional", "symbolic", "share"), strict=True):
        np.testing.assert_allclose(line.get_xdata(), two_planes["plane_angle"].values)
        np.testing.assert_allclose(line.get_ydata(), two_planes[f"plane_{name}"].values[0, 0])


def test_scores_get_a_row_of_planes_only_if_they_have_them(two_planes):
    figure, axes = report.panels(2, 3)
    assert report.plot_scores(two_planes, axes) is figure
    np.testing.assert_allclose(axes[0, 2].images[0].get_array(), two_planes["symbolic"].values)
    assert axes[1, 1].get_title() == "most positional: layer 0, head 0"
    heads = {name: two_planes[name] for name in ("positional", "symbolic")}
    assert report.plot_scores(heads).axes[0].get_gridspec().get_geometry() == (1, 3)


def test_the_keys_of_one_example_and_plane_are_drawn(one_plane):
    vectors = {name: one_plane[name] for name in ("rotated_query", "rotated_key")}
    ax = report.plot_queries_and_keys(vectors, answer_key=2).axes[0]
    keys = np.squeeze(vectors["rotated_key"].values)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), keys[:-1])
    np.testing.assert_allclose(ax.lines[0].get_xydata(), keys[2:3])


def test_several_examples_and_planes_are_drawn_after_the_selection_that_is_asked_for(two_planes):
    vectors = {name: two_planes[name] for name in ("rotated_query", "rotated_key")}
    with pytest.raises(InputError, match=r"isel\(example=0, plane=0\).*as_dataset"):
        report.plot_queries_and_keys(vectors)
    ax = report.plot_queries_and_keys(as_dataset(vectors).isel(example=1, plane=1)).axes[0]
    keys = vectors["rotated_key"].values[1, 0, :-1, 0, 1]
    np.testing.assert_allclose(ax.collections[0].get_offsets(), keys)


def test_a_subspace_has_a_named_cloud_for_each_label(one_plane):
    ax = report.plot_subspace(one_plane, INDEX.outputs).axes[0]
    points = one_plane["subspace_point"].values
    labels = one_plane["subspace_label"].values
    assert [text.get_text() for text in ax.texts] == INDEX.outputs
    for label, cloud in enumerate(ax.collections):
        np.testing.assert_allclose(cloud.get_offsets(), points[0, labels == label])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("plot_overview", (BY_SCALE, [TIMELINE])),
        ("plot_behaviour", (BY_SCALE, TIMELINE)),
        ("plot_head_scores", (BY_SCALE, TIMELINE)),
        ("plot_head_paths", (BY_SCALE, 0)),
        ("plot_strata", (BY_SCALE, TIMELINE, "scale")),
        ("plot_scales", (BY_SCALE, [TIMELINE])),
        ("plot_curves", ({"a": BY_SCALE["accuracy_by_scale"]}, "step")),
        ("plot_plane_scores", (Labelled(np.zeros(2), ["plane"]),)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_figure_of_training_says_that_it_needs_steps(name, arguments):
    with pytest.raises(InputError, match=r"the axis 'step'.*run\.replay"):
        getattr(report, name)(*arguments)
