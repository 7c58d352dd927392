"""Fast, composable reinforcement learning for language models."""

import lazy_loader

# __init__.pyi lists the exports. Each is imported on first access, so that `rlmods --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
