"""Rollouts -> each scorer's values -> rewards."""
