"""Okabe and Ito's colours, safe for colour-blind readers, and a pale one for each phase."""

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
CONTROL_COLOUR = "#8C8C8C"
PHASE_COLOURS = {
    "chance": "#E4E4E4",
    "heuristic": "#FBDDB5",
    "memorised": "#F0D3E3",
    "narrow": "#D3EDDF",
    "undecided": "#E3DEF2",
    "transition": "#FFFBE6",
    "systematic": "#CBE4F5",
}
