"""The pool of prefill workers that a language service calls."""
