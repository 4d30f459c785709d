"""A fork: a new run whose members start from another run's state, perhaps in several arms."""
