"""What a folder is to hold, and the checks that come before any training."""
