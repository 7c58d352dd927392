"""vLLM as a sampler. vLLM itself is imported only once an engine is built."""
