"""The settings of a run, and the trainer: groups of members, compiled and vmapped."""
