"""Correctness, call by call: repeating, reopening, and changing what a trace holds."""

import contextlib
from collections.abc import Iterator

from hypothesis import HealthCheck, Phase, settings, stateful
from hypothesis import strategies as st

from tracekit_conformance.model import CHAINS, MOST_DRAWS, Model
from tracekit_conformance.rules import rule
from tracekit_conformance.subject import Subject


@contextlib.contextmanager
def _started(subject: Subject) -> Iterator[Model]:
    """Room for 10 draws, with 7 and 3 committed. What is done to it is committed and checked."""
    with contextlib.closing(Model(subject)) as model:
        model.append(0, 7)
        model.append(1, 3)
        model.commit()
        yield model
        model.check()  # nothing so far may have harmed the last commit
        model.commit()
        model.check()


@rule("correctness.repeated-append", "Let a piece replace what its region holds.")
def repeated_append(subject: Subject) -> None:
    with _started(subject) as model:
        model.repeat(0, 2, 7)
        model.append(1, 4)
        model.repeat(1, 0, 7)


@rule("correctness.reopen", "Opening for writing must keep the trace, and `close` must not commit.")
def reopen(subject: Subject) -> None:
    with _started(subject) as model:
        model.append(0, 3)
        model.reopen()
        model.append(0, 2)
        model.finalize()
        model.append(1, 7)


@rule("correctness.extend", "When `declare` lengthens an array, keep its values.")
def extend(subject: Subject) -> None:
    with _started(subject) as model:
        model.append(0, 3)
        model.resize(25)
        model.append(0, 15)


@rule("correctness.trim", "When `declare` shortens an array, keep the values that still fit.")
def trim(subject: Subject) -> None:
    with _started(subject) as model:
        model.resize(7)
        model.commit()
        model.check()
        model.resize(14)
        model.append(0, 7)


@rule("correctness.add-group", "When `declare` adds arrays, leave the others as they are.")
def add_group(subject: Subject) -> None:
    with _started(subject) as model:
        model.add_group("log_likelihood")
        model.append(1, 5, "log_likelihood")


@rule(
    "correctness.state-machine", "Repeat the steps that are listed, and mend the first that errs."
)
def state_machine(subject: Subject) -> None:
    chains, groups = st.integers(0, CHAINS - 1), st.sampled_from(["posterior", "extra"])

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model(subject)

        @stateful.rule(chain=chains, size=st.integers(1, 9), group=groups, commit=st.booleans())
        def append(self, chain: int, size: int, group: str, commit: bool) -> None:
            if group not in self.model.counts:
                self.model.add_group(group)
            self.model.append(chain, size, group)
            if commit:
                self.model.commit()

        @stateful.rule(chain=chains, start=st.integers(0, 9))
        def repeat(self, chain: int, start: int) -> None:
            self.model.repeat(chain, start, self.model.counts["posterior"][chain])

        @stateful.rule(draws=st.integers(1, MOST_DRAWS))
        def resize(self, draws: int) -> None:
            self.model.resize(draws)

        @stateful.rule(finalize=st.booleans())
        def reopen(self, finalize: bool) -> None:
            (self.model.finalize if finalize else self.model.reopen)()

        @stateful.invariant()
        def holds_its_last_commit(self) -> None:
            self.model.check()

        def teardown(self) -> None:
            self.model.close()

    run = settings(
        max_examples=8,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking against a real store takes minutes
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    stateful.run_state_machine_as_test(Machine, settings=run)
