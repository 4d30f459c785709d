"""What was found about a run, as plain facts and as sentences for a reader."""
