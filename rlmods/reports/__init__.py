"""`rlmods report`. It reads run directories as JSON and YAML files, so it does not import torch."""
