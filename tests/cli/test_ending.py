"""The finding with which `run` ends."""

import pytest

from jaxattn.analysis.timeline import Intervention, Timeline
from jaxattn.cli.ending import finding_lines

BIAS = Intervention(kind="steering", name="bias L0H0", start=0, end=9, strength=1)


def timeline_with(overlap, interventions):
    return Timeline(
        member=0, settings={}, outcome="chance", overlap=overlap, interventions=interventions
    )


@pytest.mark.parametrize("sentences", [1, 500])
def test_caveats_outlast_a_summary_of_any_length(sentences):
    timeline = timeline_with(7, [BIAS])
    lines = finding_lines("It learnt the rule. " * sentences, [timeline] * 40)
    text = " ".join(lines)
    assert len(lines) <= 9
    assert text.startswith("It learnt the rule.")
    assert text.count(timeline.describe_steering()) == 1
    assert text.endswith("also occur in training, which flatters the results.")


def test_a_clean_run_has_no_caveat():
    assert finding_lines("It learnt the rule.", [timeline_with(0, [])]) == ["It learnt the rule."]
