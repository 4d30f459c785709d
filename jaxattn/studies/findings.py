"""What papers report. A study attaches each of its claims to one of these."""

from enum import Enum


class Finding(Enum):
    """Each is a paper's short name, and the finding in our words."""

    EXCLUSION = "Scores", "A focused head is positional or symbolic, and never both"
    PURE_HEADS = "Scores", "A pure positional head solves Index, and a pure symbolic one Retrieval"
    PLANE_SPEEDS = "Scores", "Index needs a fast RoPE plane, and Retrieval a slow one"
    U_SHAPES = "Scores", "By the answer's position, Index has a U and Retrieval an inverted U"
    TWO_PLANES = "Scores", "Partial induction needs two planes, since no pure head solves it"
    ANTICORRELATION = "Scores", "In real models, the two scores anticorrelate over heads"
    SLOW_PLANES = "Scores", "In real models, slow planes are symbolic and fast ones positional"
    EARLY_LAYERS = "Scores", "In real models, early layers are the more positional"

    HEAD_KINDS = "Multi-hop", "Number grows positional heads, and Letter symbolic ones"
    HOP_ORDER = "Multi-hop", "Number's hops are learnt in turn, and Letter's together"
    SYMBOLIC_REACH = "Multi-hop", "Symbolic heads generalise to longer inputs than positional ones"
    INDEX_BOUND = "Multi-hop", "The positional mechanism obeys the bound on its discrepancy"
    RETRIEVAL_BOUND = "Multi-hop", "The symbolic mechanism obeys the bound on its discrepancy"

    THREE_PHASES = "Binding", "Training goes from chance, through a shortcut, to the real rule"
    CHAIN = "Binding", "The value moves along the chain of assignments"
    SUBSPACES = "Binding", "Names and constants have separate subspaces"
    PERSISTENCE = "Binding", "The shortcut persists beneath the final mechanism"

    APE_FAILS = "Lengths", "Absolute positions do not generalise to longer inputs"
    IPE_SUCCEEDS = "Lengths", "Ideal position labels do generalise"
    OPERATORS = "Lengths", "No encoding helps once a task needs new operators at each scale"
    SCALE_HINT = "Lengths", "A hint of the instance's scale speeds up learning"
    LEARNED_LABELS = "Lengths", "A learned encoding finds the task's relation"

    EXACT_SOLUTIONS = "Pairs", "The table can be held exactly in the MLP, the logits or the values"
    STALLING = "Pairs", "A softmax or a normalisation frees descent from points where it stalls"
    UNCONSTRAINED = "Pairs", "The model whose attention is unconstrained does best"

    # From outside the five papers.
    GROKKING = "Classics", "Under weight decay, a model memorises first and generalises much later"
    INDUCTION_HEADS = "Classics", "Recall rests on a previous-token head and an induction head"
    INDUCTION_KINDS = "Classics", "The first of those heads is positional, and the second symbolic"
    MARKOV_STAGES = (
        "Classics",
        "On Markov chains, a model goes from uniform, by unigrams, to bigrams",
    )

    # The scores' paper leaves the second of these open. The last three test our own methods.
    BIAS_HELPS = "Steering", "A bias toward the previous token brings induction sooner"
    IMPOSED_KINDS = "Steering", "Imposing a type on the heads helps a model to learn or generalise"
    CURRICULUM = "Steering", "A curriculum takes character tokens off their plateau"
    ATTRIBUTION = "Steering", "Edge attribution agrees with exact path patching"
    UNNAMED_SHORTCUT = "Steering", "A shortcut can be found without being named"

    # Our own questions about the demo.
    NEEDED_HEADS = "Causes", "The heads that end up carrying the answer set the transition's pace"
    DECIDED_EARLY = "Causes", "Its timing is mostly decided while the model follows its shortcut"
    HARD_PROGRAMS = "Causes", "Hard programs push it on, and those that line 1 answers hold it back"

    @property
    def paper(self) -> str:
        return self.value[0]

    @property
    def text(self) -> str:
        return self.value[1]
