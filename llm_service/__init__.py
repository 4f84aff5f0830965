"""The language service: OpenAI routes in front of a tensor-parallel engine."""
