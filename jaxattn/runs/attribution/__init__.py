"""Which training examples moved a target, and whether real retrainings agree."""
