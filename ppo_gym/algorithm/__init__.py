"""PPO itself, and the pure functions that it is made of. Nothing here knows what text is."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
