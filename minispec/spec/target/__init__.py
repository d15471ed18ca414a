"""The target's side of speculation: the round, and where its drafts come from."""
