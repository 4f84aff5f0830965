"""OpenAI-compatible routes and the parsers behind them."""
