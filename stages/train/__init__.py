"""Pairs and a policy -> the next policy."""
