"""The run folder, as docs/format.md sets it out. Reading it needs neither JAX nor Orbax."""
