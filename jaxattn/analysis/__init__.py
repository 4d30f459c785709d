"""After training: replay, phases, and statistics over seeds."""
