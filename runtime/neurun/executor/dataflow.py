"""The executors that follow dependencies rather than the plan's order."""

from __future__ import annotations

import threading
from collections import defaultdict
from graphlib import TopologicalSorter

from neurun.errors import CancelledError
from neurun.executor.executable import Environment, Executable, Values
from neurun.plan.compiled import Plan


class Dataflow(Executable):
    """One thread runs the steps in the order in which they become ready."""

    def __init__(self, plan: Plan, environment: Environment) -> None:
        super().__init__(plan, environment)
        sorter = TopologicalSorter({position: step.after for position, step in enumerate(plan.steps)})
        self.actions = [self.actions[position] for position in sorter.static_order()]


class Parallel(Executable):
    """Each backend has a thread, which starts a step once the steps before it have finished.

    The threads last for one run, so that none outlives a session or is lost in a `fork`.
    """

    def __init__(self, plan: Plan, environment: Environment) -> None:
        super().__init__(plan, environment)
        lanes = defaultdict(list)
        for position, step in enumerate(plan.steps):
            lanes[step.backend].append(position)
        self._lanes = list(lanes.values())
        self._is_chain = all(at - 1 in step.after for at, step in enumerate(plan.steps) if at)

    def _perform(self, values: Values) -> None:
        if self._is_chain or len(self._lanes) == 1:
            super()._perform(values)
            return
        finished = [threading.Event() for _ in self.actions]
        errors: list[BaseException] = []

        def fail(error: BaseException) -> None:
            errors.append(error)
            self.environment.control.cancel.value = 1  # Stops the other lanes, even in an endless loop.
            for event in finished:
                event.set()

        def work(lane: list[int]) -> None:
            try:
                for position in lane:
                    for earlier in self.plan.steps[position].after:
                        finished[earlier].wait()
                    if errors:
                        return
                    self.actions[position].perform(values)
                    finished[position].set()
            except BaseException as error:
                fail(error)

        threads = [threading.Thread(target=work, args=(lane,), daemon=True) for lane in self._lanes[1:]]
        for thread in threads:
            thread.start()
        work(self._lanes[0])
        try:
            for event in finished:
                event.wait()
        except BaseException as error:  # Ctrl-C
            fail(error)
        for thread in threads:
            thread.join()
        if errors:
            self.environment.control.cancel.value = 0
            raise next((error for error in errors if not isinstance(error, CancelledError)), errors[0])
