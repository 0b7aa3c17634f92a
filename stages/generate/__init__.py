"""Prompts and a policy -> rollouts."""
