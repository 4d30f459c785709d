"""`train`, `open_run` and `Run`: training, storage and analysis tied together."""
