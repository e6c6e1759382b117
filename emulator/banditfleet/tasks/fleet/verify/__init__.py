"""What `verify` checks in a fleet's record."""
