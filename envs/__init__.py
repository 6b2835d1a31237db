"""Text generation as a Gymnasium environment: tokens are actions, and the score comes last."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
