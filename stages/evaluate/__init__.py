"""Held-out rollouts and rewards -> figures with intervals. No torch."""
