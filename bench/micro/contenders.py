"""The allocators and indexes that are compared: kvcore's, a deque, and the user's own."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import kvcore
from bench.micro.allocator_cases import BLOCKS
from bench.micro.index_cases import BLOCK_SIZE
from kvcore.policy.loading import OWN, described, load_module


@dataclass(frozen=True)
class Contender:
    name: str
    cls: type
    supports: frozenset[str]
    is_users: bool = False


@dataclass(frozen=True)
class Interface:
    """What the benchmarks ask of a class, and the classes that they always time."""

    argument: str  # of the constructor
    value: int  # of that argument
    methods: tuple[str, ...]
    capabilities: dict[str, tuple[str, ...]]  # each with the methods that it adds
    built_in: tuple[Contender, ...]

    def load(self, item: str) -> Contender:
        source, _, name = item.rpartition(":")
        if not source or not name:
            raise kvcore.ArgumentError(f"that names no class; give {OWN}")
        members = vars(load_module(source))
        classes = {key: value for key, value in members.items() if isinstance(value, type)}
        if name not in classes:
            raise kvcore.ArgumentError(
                f"{source} has no class {name!r}; it has {', '.join(classes) or 'none'}"
            )
        supports = getattr(classes[name], "supports", ())
        if not isinstance(supports, tuple | list | set | frozenset) or any(
            word not in self.capabilities for word in supports
        ):
            raise kvcore.ArgumentError(
                f"{name}.supports is {supports!r} but must be a tuple with some of "
                f"{', '.join(map(repr, self.capabilities))}"
            )
        contender = Contender(item, classes[name], frozenset(supports), is_users=True)
        self._check_methods(contender)
        return contender

    def _check_methods(self, contender: Contender) -> None:
        name = contender.cls.__name__
        # An instance is needed, since a wrapper of native code may set its methods in __init__.
        try:
            instance = contender.cls(self.value)
        except Exception as error:  # the user's code may raise anything
            raise kvcore.ArgumentError(
                f"{name}({self.value}) raised {described(error)}; it must take {self.argument} as "
                "its first argument"
            ) from error
        added = (method for word in contender.supports for method in self.capabilities[word])
        needed = [*self.methods, *added]
        if missing := [method for method in needed if not hasattr(instance, method)]:
            raise kvcore.ArgumentError(
                f"{name} has no {' and no '.join(missing)}; it needs {', '.join(needed)}"
            )


class Deque:
    """The least that a free list can cost in Python. It checks and counts nothing."""

    def __init__(self, num_blocks: int) -> None:
        blocks = deque(range(num_blocks))
        self.allocate_one, self.free = blocks.pop, blocks.append


_OF_ALLOCATORS = {"batches": ("allocate",), "sizes": (), "domains": (), "threads": ()}
INTERFACES = {
    "allocator": Interface(
        "num_blocks",
        BLOCKS,
        ("allocate_one", "free"),
        _OF_ALLOCATORS,
        (
            Contender("kvcore", kvcore.BlockAllocator, frozenset(_OF_ALLOCATORS)),
            Contender("deque", Deque, frozenset(["threads"])),
        ),
    ),
    "index": Interface(
        "block_size",
        BLOCK_SIZE,
        ("match", "insert"),
        {"eviction": ("evict",)},
        (Contender("kvcore", kvcore.PrefixIndex, frozenset(["eviction"])),),
    ),
}
