"""Tables that grow with raw ids."""

from .table import DynamicTable

__all__ = ["DynamicTable"]
