"""The drafter's side of speculation: sessions, and the steps that guess for them."""
