"""The public API: the names of version 0.1.0 exist, and every exported class has arguments and an example."""

import doctest
import inspect
import json
import re
from annotationlib import Format
from importlib import import_module
from pathlib import Path

import pytest

MODULE_NAMES = ["rlmods", "rlmods.chat", "rlmods.collectors", "rlmods.envs", "rlmods.objectives", "rlmods.testing"]
RAY_CLASSES = {"RayEnv", "RayLearner", "Replicas"}
VLLM_CLASSES = {"AsyncVLLM", "VLLMUpdater", "VLLMWrapper"}
RELEASED_NAMES = json.loads((Path(__file__).parent / "fixtures/exports_0_1_0.json").read_text())
EXPORTED_CLASSES = {
    name: value
    for module in map(import_module, MODULE_NAMES)
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name))
}


@pytest.mark.parametrize("module_name", RELEASED_NAMES)
def test_released_names_are_still_exported(module_name):
    module = import_module(module_name)
    assert [name for name in RELEASED_NAMES[module_name] if not hasattr(module, name)] == []


@pytest.mark.parametrize("name", EXPORTED_CLASSES)
def test_class_documents_its_arguments(name):
    cls = EXPORTED_CLASSES[name]
    has_constructor = inspect.isfunction(cls.__init__) and cls.__init__.__module__.startswith("rlmods")
    signature = inspect.signature(cls.__init__, annotation_format=Format.FORWARDREF)
    parameters = list(signature.parameters)[1:] if has_constructor else []
    documented = re.findall(r"^ +\**(\w+):", cls.__doc__.partition("Args:")[2], re.MULTILINE)
    assert [parameter for parameter in parameters if parameter not in documented] == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.vllm] if name in VLLM_CLASSES else []) for name in EXPORTED_CLASSES]
)
def test_class_example_runs(name, request):
    if name in RAY_CLASSES | VLLM_CLASSES:
        request.getfixturevalue("cluster")
    docstring = EXPORTED_CLASSES[name].__doc__
    example = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, None, None)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert result.attempted > 0
    assert result.failed == 0
