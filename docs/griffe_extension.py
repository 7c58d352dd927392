"""Docstring preprocessing for the API page."""

import re

import griffe


class DoctestExamples(griffe.Extension):
    """Render an `Example:` section as highlighted code. Griffe parses doctests only under the title `Examples:`."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
