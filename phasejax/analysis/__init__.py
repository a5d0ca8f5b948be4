"""Statistics on returns and transitions, from any source. Only the diagnostics of trained runs need JAX."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
