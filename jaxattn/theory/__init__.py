"""Theory that runs: hand-built heads, the multi-hop mechanisms, and bounds. After Urrutia et al."""

from jaxattn.theory.bounds import exclusion_sides, index_discrepancy, retrieval_discrepancy
from jaxattn.theory.heads import index_head, partial_induction_head, retrieval_head
from jaxattn.theory.mechanisms import solve_letter, solve_number

__all__ = [
    "exclusion_sides",
    "index_discrepancy",
    "index_head",
    "partial_induction_head",
    "retrieval_discrepancy",
    "retrieval_head",
    "solve_letter",
    "solve_number",
]
