"""Rewards -> pairs, winners or advantages. No torch."""
