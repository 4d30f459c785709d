"""The sets of examples on which a run is evaluated, and its phases judged."""
