"""Loading, patching, running and saving transformers models, and the heads on their outputs."""
