"""The multi-hop findings on their paper's own model, tokens and recipe, with one seed."""

from jaxattn.studies import multihop
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, median

# These only measure less often. The training is the preset's.
SPARSE = {
    "evaluate": {
        "every": 100,
        "growth": 0,
        "examples": 1024,
        "locate": False,
        "probes": ["scores"],
    },
    "checkpoint.every": 250,
}
PAPERS_LEAD = 0.2  # The paper's Letter model leads by 0.26 at 100 tokens.


def conduct(study: Study) -> None:
    runs = {name: study.train(f"{name}-paper", SPARSE, seeds=1) for name in multihop.KINDS}
    multihop.trained_models(study, runs, least_lead=PAPERS_LEAD)

    number = runs["number"]
    longer = median(multihop.with_extra_tokens(number, 100, "accuracy", {}).accuracy).squeeze()
    claim = "4. Number with 100 extra tokens: accuracy"
    control = {"guessing": number.examples.chance}
    study.on(Finding.SYMBOLIC_REACH).check(claim, longer, ">=", 0.5, control, role="context")
