"""Samples that cannot be read, or that give NaN: how many a run may skip, and what it says of them."""

from collections.abc import Collection

from rdzv.base.console import count, say
from rdzv.base.errors import RdzvError


class BadSamples:
    """Those of one step. Each has a name, such as "training sample 141", and a reason, such as "gives NaN"."""

    def __init__(self, limit: int, known: Collection[str] = ()) -> None:
        """`known`: those that earlier steps have skipped."""
        self._limit = limit
        self.known = frozenset(known)
        self.found: dict[str, str] = {}

    def are_too_many(self, others: Collection[str] = ()) -> bool:
        """With those that other workers have found."""
        new = {*self.found, *others} - self.known
        return bool(new) and len(self.known) + len(new) > self._limit

    def error(self) -> RdzvError:
        name = min(self.found.keys() - self.known)
        return RdzvError(f"{name.capitalize()} {self.found[name]}\n{self._fix}")

    def announce(self) -> list[str]:
        """Name the new ones, and give their names."""
        new = sorted(self.found.keys() - self.known)
        for number, name in enumerate(new, len(self.known) + 1):
            say(f"Skipping {name} ({number} of at most {self._limit}), which {self.found[name]}")
        return new

    @property
    def _fix(self) -> str:
        repair = "Repaired data may count as a new run: trainer.continue_from=RUN then keeps this one's progress."
        if self._limit:
            return f"That is more than {count(self._limit, 'bad sample')}. Raise trainer.skip_bad_samples. {repair}"
        return f"Add trainer.skip_bad_samples=N, with parallel=data, to go on without up to N such samples. {repair}"
