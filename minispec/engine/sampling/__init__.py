"""From logits to tokens, a whole batch at once: the same steps for the target and the drafter."""
