"""Reading the user's tables, arrays and text."""
