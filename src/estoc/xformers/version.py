"""The release of xFormers whose interface this layer follows."""

__version__ = "0.0.35"
