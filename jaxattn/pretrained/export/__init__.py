"""Writing a member as a folder that `transformers` loads."""
