"""Schema changes of the shop."""
