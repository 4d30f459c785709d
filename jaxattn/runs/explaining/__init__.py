"""`explain`: gathering the evidence for each part of a member's account."""
