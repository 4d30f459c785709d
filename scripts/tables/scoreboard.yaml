# For each finding: the one check that the scoreboard shows, its figure in short, and the paper's.
EXCLUSION:
  check: The lower of a head's two scores, at its highest over focused heads
  figure: the lower score of a focused head, at most
  paper: a theorem
PURE_HEADS:
  check: "Hand-built index head: accuracy"
  figure: a hand-built head's accuracy on Index
  paper: a theorem
PLANE_SPEEDS:
  check: "Index: accuracy at its best angle"
  figure: accuracy on Index at its best angle
U_SHAPES:
  check: "Index: the U, outer - middle quarters, at 32 tokens"
  figure: Index's lead at the ends, with 32 tokens
TWO_PLANES:
  check: "Partial induction: two planes - the best single plane, at convergence"
  figure: the lead of two planes over one
ANTICORRELATION:
  check: Correlation of the two scores over heads, 32 facts
  figure: their correlation
  paper: "-0.91"
SLOW_PLANES:
  check: "Slowest - fastest quarter of planes: symbolic"
  figure: symbolic score, slow less fast planes
EARLY_LAYERS:
  check: Median positional score, first - second half of the layers
  figure: positional score, early less late layers
  paper: "0.27"
HEAD_KINDS:
  check: "Number: pure positional heads"
  figure: Number's pure positional heads
HOP_ORDER:
  check: "Number: steps from learning 1 hop to learning 4, as a share of all"
  figure: share of Number's steps between its first hop and its last
SYMBOLIC_REACH:
  check: "With 100 extra tokens and decoys: letter - number accuracy"
  figure: Letter's lead with 100 more tokens
  paper: "0.26"
INDEX_BOUND:
  check: "Number mechanism: discrepancy / bound up to 100 tokens, as stated"
  figure: discrepancy over its bound
  paper: at most 1
RETRIEVAL_BOUND:
  check: "Letter mechanism: discrepancy / bound up to 100 tokens, as stated"
  figure: discrepancy over its bound
  paper: at most 1
THREE_PHASES:
  check: "Characters, no convolution: share of seeds that go through the three phases"
  figure: share of seeds that do so
CHAIN:
  check: Answers moved by a patch after the first layer, at the chain's second line, under the demo's AdamW
  figure: answers moved at the chain's second line
SUBSPACES:
  check: "A changed constant, a layer before the last: answers moved within the names' subspace / by all"
  figure: share of a changed constant in the names' subspace
PERSISTENCE:
  check: Answers moved by a change to line 1 that only the query sees, at the end
  figure: answers still read straight from line 1
APE_FAILS:
  check: "APE, aligned copy: scale 20"
  figure: accuracy on copying 20 digits
IPE_SUCCEEDS:
  check: "IPE with a hint, division in base 10: scale 20"
  figure: accuracy on dividing 20 decimal digits
OPERATORS:
  check: "Parity without steps, IPE, best seed: scale 20"
  figure: accuracy on the parity of 20 digits
SCALE_HINT:
  check: "RPE on addition, gain from the hint in mean accuracy through training: lower end"
  figure: gain in mean accuracy, at least
LEARNED_LABELS:
  check: "LBPE, select-middle: scale 20"
  figure: accuracy on the middle of 20 digits
EXACT_SOLUTIONS:
  check: "Table in value: worst error over 6 tables"
  figure: the worst error, with the table in the values
  paper: "0"
STALLING:
  check: "The layer, trained from the origin with LayerNorm: loss"
  figure: loss from the origin, with LayerNorm
UNCONSTRAINED:
  check: "Final loss, unconstrained / the best constrained: the paper's layer"
  figure: its loss over the best other's
  paper: under 1
GROKKING:
  check: "Decay 1: the transition step / the step that fits the training set"
  figure: the step of generalising over that of fitting
INDUCTION_HEADS:
  check: Share of the accuracy lost, four heads a layer, if the previous-token heads cannot see the previous token
  figure: accuracy lost if the previous token is hidden
INDUCTION_KINDS:
  check: "The strongest previous-token head: positional - symbolic"
  figure: the first head's positional less symbolic score
MARKOV_STAGES:
  check: Share of seeds that go from uniform, through unigram, to bigram
  figure: share of seeds that do so
BIAS_HELPS:
  check: Speed-up from a bias of 4 on one head, toward the previous token
  figure: speed-up from the strongest bias
IMPOSED_KINDS:
  check: Pairs of a task and a penalty under which the model turns sooner
  figure: cases that learn sooner, of 18
CURRICULUM:
  check: "Character tokens, no convolution: share of seeds that end systematic"
  figure: share of seeds that learn the rule
  page: steering
ATTRIBUTION:
  check: Correlation with exact effects in the worst seed, for other_example
  figure: their correlation, in the worst seed
UNNAMED_SHORTCUT:
  check: Share of seeds in which the search finds line 1's constant, in the heuristic phase
  figure: share of seeds in which it is found
NEEDED_HEADS:
  check: Steps by which a freeze of a top head surely delays it beyond its placebo, in the best layer
  figure: delay beyond the placebo's, at least
DECIDED_EARLY:
  check: The lower end of the decided share at the second fork step
  figure: the decided share at step 150, at least
HARD_PROGRAMS:
  check: Share of seeds in which hard programs clearly help, and line 1's clearly harm
  figure: share of seeds in which both hold
