"""Adapters for the environments and rewards of other libraries."""
