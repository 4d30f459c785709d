"""Theory that runs: hand-built weights and mechanisms, bounds, and stationary points.

Nothing here needs training. The hand-built models are ordinary `Model`s, which probes can measure.
"""

from jaxattn.theory.bounds import exclusion_sides, index_discrepancy, retrieval_discrepancy
from jaxattn.theory.heads import index_head, partial_induction_head, retrieval_head
from jaxattn.theory.induction import induction_circuit
from jaxattn.theory.mechanisms import solve_letter, solve_number
from jaxattn.theory.pair_solutions import pair_solution
from jaxattn.theory.pola import fit_pola, linear_complexity
from jaxattn.theory.relations import check_relation
from jaxattn.theory.stationary import reduced_loss, stationary_points

__all__ = [
    "check_relation",
    "exclusion_sides",
    "fit_pola",
    "index_discrepancy",
    "index_head",
    "induction_circuit",
    "linear_complexity",
    "pair_solution",
    "partial_induction_head",
    "reduced_loss",
    "retrieval_discrepancy",
    "retrieval_head",
    "solve_letter",
    "solve_number",
    "stationary_points",
]
