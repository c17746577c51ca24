"""Running blocks of rounds with all examples and personal leaves on the device."""

import functools
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np
from jax import Array

from fedjax_robust._core import trees
from fedjax_robust._training.layout import everywhere, place
from fedjax_robust.data import Examples
from fedjax_robust.simulation import RoundInfo, Simulation, State
from fedjax_robust.simulation._local import Source


class Program:
    """Up to `rounds` rounds as one device program, which updates the state in place."""

    def __init__(self, simulation: Simulation, rounds: int, *shapes: Any) -> None:
        """Tracing, on the shapes of a state, a source and the flags, finds a model's mistakes."""

        def run(state: State, data: Source, corrupted: Array, until: Array) -> Any:
            return simulation.run(state, data, corrupted, rounds=rounds, until=until)

        self._mesh = simulation.execution.mesh
        sharding = everywhere(self._mesh)
        jitted = jax.jit(run, donate_argnums=0, in_shardings=sharding, out_shardings=sharding)
        self._traced = jitted.trace(*shapes, np.int32(0))
        self.info_shapes: RoundInfo = self._traced.out_info[1]
        self._compiling: Future[Any] | None = None

    def compile_on(self, pool: Executor) -> Future[Any]:
        # Lowered here, since JAX's settings hold only for the thread that set them.
        self._compiling = pool.submit(self._traced.lower().compile)
        return self._compiling

    def __call__(self, state: State, data: Source, corrupted: Array, until: int) -> Any:
        return self._compiled(state, data, corrupted, place(np.int32(until), self._mesh))

    @functools.cached_property
    def _compiled(self) -> Any:
        return self._compiling.result() if self._compiling else self._traced.lower().compile()


class Resident:
    def __init__(
        self, simulation: Simulation, shapes: State, train: Examples, corrupted: Any, block: int
    ) -> None:
        self._mesh, self._inputs = simulation.execution.mesh, (train._for_device(), corrupted)
        self.program = Program(simulation, block, shapes, *self._inputs)

    def adopt(self, state: State) -> State:
        """Take a state from the host. Personal leaves of one row stand for every client's."""
        clients, sharding = self._inputs[0].clients, everywhere(self._mesh)

        def for_all(x: Array) -> Array:
            return jax.numpy.broadcast_to(x, (clients, *x.shape[1:]))

        state = place(state, self._mesh)
        if all(len(leaf) == clients for leaf in jax.tree.leaves(state.personal)):
            return state
        spread = jax.jit(functools.partial(jax.tree.map, for_all), out_shardings=sharding)
        return state._replace(personal=spread(state.personal))

    def advance(self, state: State, until: int) -> tuple[State, RoundInfo]:
        start = int(state.round)
        state, infos = self.program(state, *self._placed, until)
        return state, played(infos, int(state.round) - start)

    @functools.cached_property
    def _placed(self) -> tuple[Examples, Array]:
        return place(self._inputs, self._mesh)


def played(infos: RoundInfo, rounds: int) -> RoundInfo:
    """The first infos of a block, on the host."""
    return trees.take(jax.device_get(infos), np.arange(rounds))
