"""One member's update: its batch, its objective and its optimiser. All of it is traced."""
