"""Tasks on strings of digits, which test whether a model generalises to longer inputs."""
