"""`LLM`: the engine in the caller's own process, in vLLM's shapes."""
