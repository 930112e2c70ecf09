"""xFormers' names, as a thin layer over estoc's attention. See docs/xformers.md."""

from estoc.xformers.version import __version__ as __version__
