"""Recipes, which select the components of an algorithm, and the options that each one takes.

`rlmods --help` imports this package, so a module imports torch-dependent components only inside its functions.
"""
