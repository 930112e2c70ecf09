"""`import xformers`, answered by estoc."""

import sys

from estoc.xformers import ops as ops
from estoc.xformers import version as version

__version__ = version.__version__
_has_cpp_library = True  # ComfyUI reads this to learn whether attention works

# The same module objects under both names, so that a class is the same class by either path.
for _name, _module in list(sys.modules.items()):
    if _name.startswith(("estoc.xformers.ops", "estoc.xformers.version")):
        sys.modules[_name.removeprefix("estoc.")] = _module
