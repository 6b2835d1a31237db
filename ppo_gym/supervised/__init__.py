"""The stages before PPO: fine-tuning on demonstrations, a reward model, and DPO."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
