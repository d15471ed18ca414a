"""The inference engine: requests in, one ragged step at a time, tokens out."""
