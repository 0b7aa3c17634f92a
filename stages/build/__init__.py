"""Rewards -> preference pairs. No torch."""
