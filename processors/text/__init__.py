"""Messages to token ids: tokenizer, chat template and prompt."""
