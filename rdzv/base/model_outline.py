"""How a process built its model, in enough detail to say where another built it differently, and why."""

import base64
import math
import re
import zlib
from contextlib import suppress

from pydantic import BaseModel

MOST_UNPACKED_BYTES = 32 << 20
TOLERANCE = 0.03  # of a tensor's norm; other devices and precisions round well within it

_FROM_A_SET = "If it comes from a set or a folder's listing, sort that."
_FROM_A_GENERATOR = "If it is random, draw it from a seeded generator."
_MADE_UP = re.compile(r"[0-9a-f][0-9a-f_-]{5,}")  # as id(), hash() and uuid give


class ModelOutline(BaseModel, frozen=True):
    parameters: dict[str, str] = {}  # in order, each with its shape and type
    frozen: list[str] = []
    # What neither a checkpoint nor a heal carries, by name and shape:
    tensors: dict[str, list[float]] = {}  # the norm, and some projections
    vocabularies: dict[str, tuple[str, str]] = {}  # hashes of the entries, and of their order
    hash_seed: str = ""

    def packed(self) -> str:
        """A large model has thousands of similar names, and each worker's record in etcd holds this."""
        return base64.b64encode(zlib.compress(self.model_dump_json().encode())).decode()

    @staticmethod
    def unpack(text: str) -> "ModelOutline | None":
        with suppress(ValueError, zlib.error):
            content = zlib.decompressobj().decompress(base64.b64decode(text), MOST_UNPACKED_BYTES)
            return ModelOutline.model_validate_json(content)
        return None

    def other_layout(self, theirs: "ModelOutline") -> list[str]:
        """The first way in which the parameters differ."""
        own, other = self.parameters, theirs.parameters
        only_here = next((name for name in own if name not in other), None)
        only_there = next((name for name in other if name not in own), None)
        if only_here and only_there:
            is_made_up = _MADE_UP.sub("", only_here) == _MADE_UP.sub("", only_there)
            fix = "Leave id(), hash() and uuid out of a module's name." if is_made_up else _FROM_A_SET
            return [f"the model's parameter {only_here} here is called {only_there} there. {fix}"]
        if only_here or only_there:
            return [f"the model has the parameter {only_here or only_there} only {'here' if only_here else 'there'}"]
        if name := next((name for name in own if own[name] != other[name]), None):
            fix = "If no setting explains that, it follows from this machine's data or from an unseeded draw."
            return [f"the model's parameter {name}: {own[name]} here, {other[name]} there. {fix}"]
        for name, their_name in zip(own, other, strict=True):
            if name != their_name:
                return [f"the order of the model's parameters: {name} here, {their_name} there. {_FROM_A_SET}"]
        return []

    def other_frozen(self, theirs: "ModelOutline") -> list[str]:
        names = sorted(set(self.frozen) ^ set(theirs.frozen))
        return [
            f"the parameter {each} is frozen only {'here' if each in self.frozen else 'there'}" for each in names[:1]
        ]

    def other_constants(self, theirs: "ModelOutline") -> list[str]:
        """Only those that both have count, as a cache may be filled or not."""
        tensors = [
            f"{name} has other values, and is in no state_dict. {_FROM_A_GENERATOR} {_FROM_A_SET}"
            for name, own in self.tensors.items()
            if not _is_close(own, theirs.tensors.get(name, own))
        ]
        vocabularies = [
            f"{name} has the same entries in another order. {_FROM_A_SET}"
            for name, (entries, order) in self.vocabularies.items()
            if (other := theirs.vocabularies.get(name)) and other[0] == entries and other[1] != order
        ]
        return tensors + vocabularies

    def other_hash_seed(self, theirs: "ModelOutline") -> list[str]:
        if self.hash_seed == theirs.hash_seed != "random":
            return []
        return [
            f"(PYTHONHASHSEED is {self.hash_seed} here and {theirs.hash_seed} there, "
            "which gives a set of strings another order)"
        ]


def _is_close(own: list[float], other: list[float]) -> bool:
    allowed = TOLERANCE * max([*own[:1], *other[:1]], default=0)
    return all(math.isclose(first, second, abs_tol=allowed) for first, second in zip(own, other, strict=False))
