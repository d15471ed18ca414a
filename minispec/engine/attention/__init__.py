"""The attention back ends. Each owns a paged KV cache, and so chooses its layout."""
