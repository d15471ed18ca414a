"""The command line: flags, the config file, and vLLM's spellings."""
