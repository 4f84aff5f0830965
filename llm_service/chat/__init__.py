"""A conversation in; text, reasoning and tool call events out. It names no protocol."""
