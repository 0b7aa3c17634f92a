"""Baton against TRL, side by side. docs/performance.md has the method and the figures."""
