"""Spares a start two of transformers' imports, which take a fifth of its time and which a tuned model never uses.

This changes `sys.modules`, so it is for a process that is ours, and never for the library.
"""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType


def defer_transformers() -> None:
    if "transformers" not in sys.modules:
        _defer_package("transformers.models")  # It reads the source of every model, to list their names.
        _import_validators()


def _defer_package(name: str) -> None:
    """Its modules import as usual. Its own code runs when a name that it defines is first asked for."""
    spec = find_spec(name)
    assert spec is not None
    stand_in = sys.modules[name] = module_from_spec(spec)

    def load(attribute: str) -> object:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]
        return getattr(import_module(name), attribute)

    vars(stand_in)["__getattr__"] = load


def _import_validators() -> None:
    """Configs need them, and they import the layers, torch.distributed and sympy only to list the activations.

    An empty list is their own sign for "do not check". An unknown activation is still refused when the model is built.
    """
    name = "transformers.activations"
    stand_in = sys.modules[name] = ModuleType(name)
    vars(stand_in)["ACT2FN"] = {}
    with suppress(ImportError):  # Another release may want more of it. Then the config imports them itself.
        import_module("transformers.utils.type_validators")
    del sys.modules[name]
