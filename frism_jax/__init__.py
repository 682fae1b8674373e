"""Make a vision-language model reason better by merging a reasoning LLM into it.

`__init__.pyi` lists the public names. Each is imported on first use, so that `frism --help` does not import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
