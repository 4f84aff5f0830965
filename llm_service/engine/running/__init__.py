"""Runs the steps that the scheduler plans. Every tensor of the engine lives here."""
