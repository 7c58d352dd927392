"""Data rows: sources, file readers, column mapping and published dataset formats."""
