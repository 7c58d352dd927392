"""The options that all recipes share, and their parsing, coercion and scope checks. Nothing here imports torch."""
