"""Scheduler, caches, runner and sampler."""
