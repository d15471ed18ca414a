"""Who owns which block of KV memory, and the memory itself."""
