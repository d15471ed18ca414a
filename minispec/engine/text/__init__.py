"""Text in and text out: prompts, tokens, stop strings and logprobs."""
