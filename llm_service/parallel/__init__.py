"""Ranks, and how a model is cut between them."""
