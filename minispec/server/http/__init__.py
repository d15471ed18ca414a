"""The OpenAI-compatible HTTP API. It is handed a `Backend`, and knows no engine."""
