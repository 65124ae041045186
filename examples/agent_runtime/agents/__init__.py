"""An agent runtime whose processes coordinate through morphreg."""
