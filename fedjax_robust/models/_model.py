"""One calling convention for every kind of model."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from flax.traverse_util import unflatten_dict
from jax import Array

from fedjax_robust._checks import InputError
from fedjax_robust._core.trees import Tree

_MODE_FLAGS = {  # and their values in training
    **dict.fromkeys(["train", "training", "is_training"], True),
    **dict.fromkeys(["deterministic", "use_running_average"], False),
}


class Variables(NamedTuple):
    """A model's trained parameters, and its other state, such as BatchNorm's statistics."""

    params: Tree
    buffers: Tree = None

    def for_linen(self) -> dict[str, Any]:
        """As the Linen module that was trained takes them, in `module.apply(variables, x)`."""
        named = [(*name.rpartition("@"), value) for name, value in (self.buffers or {}).items()]
        if not all(at for _, at, _, _ in named):
            raise InputError("These are not the variables of one Linen module.")
        flat = {(kind, *path.split("/")): value for path, _, kind, value in named}
        return {"params": self.params, **unflatten_dict(flat)}


class Model(NamedTuple):
    """A model as two pure functions.

    Attributes:
        init: `init(key, x) -> variables`.
        apply: `apply(variables, x, key) -> (outputs, buffers)`. The key is None in evaluation.
    """

    init: Callable[[Array, Array], Variables]
    apply: Callable[[Variables, Array, Array | None], tuple[Array, Tree]]


def mode_arguments(module: Callable[..., Any], train: bool) -> dict[str, Any]:
    accepted = inspect.signature(module.__call__).parameters  # type: ignore[operator]
    return {flag: train == value for flag, value in _MODE_FLAGS.items() if flag in accepted}
