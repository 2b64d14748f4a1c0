"""How we change other libraries, and undo that.

A feature has a ``Patches`` set, and decorates each replacement with its target and its reason. The set is in force
for as long as anyone uses it.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.util.threads import new_lock

F = TypeVar("F", bound=Callable[..., object])
#: Lightning comes in two packagings.
TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")

_ABSENT = object()
#: Guards all changes to other libraries, since two PJRT threads make them together.
lock = new_lock()
#: Overrides that have been undone while another value lay on top of them.
_covered: list["Override"] = []


class Override:
    """One attribute that we have set, on a module, a class or an object."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

    def undo(self) -> None:
        """Put back what was there. If a later override lies on top, that happens once it has been undone too."""
        with lock:
            _covered.append(self)
            while any(override._restore() for override in list(_covered)):
                pass

    def _restore(self) -> bool:
        if vars(self._owner).get(self._name) is not self._value:
            return False
        _covered.remove(self)
        if self._before is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._before)
        return True


class Patch(NamedTuple):
    """One function of another library, and what we call in its place."""

    #: The module, as each packaging of the library names it.
    modules: tuple[str, ...]
    path: str
    why: str
    replacement: Callable[..., object]


class Patches:
    """The patches that one feature needs. Only modules that the script has imported are patched."""

    def __init__(self) -> None:
        self.declared: list[Patch] = []
        self._overrides: dict[tuple[Patch, str], Override] = {}
        self._users: set[object] = set()

    def wrap(self, packages: tuple[str, ...] | str, target: str, why: str) -> Callable[[F], F]:
        """Declare that ``target``, a "module:name" within the packages, calls ``replacement(original, ...)``."""
        module, _, path = target.partition(":")
        if isinstance(packages, str):
            packages = (packages,)

        def declare(replacement: F) -> F:
            modules = tuple(f"{package}.{module}".rstrip(".") for package in packages)
            self.declared.append(Patch(modules, path, why, replacement))
            return replacement

        return declare

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keep the patches in force within the block."""
        user = object()
        self.apply(user)
        try:
            yield
        finally:
            self.release(user)

    def apply_while_alive(self, owner: object) -> None:
        """Keep the patches in force until ``owner`` is garbage. That includes the process's exit handlers."""
        if id(owner) not in self._users:
            weakref.finalize(owner, self.release, id(owner)).atexit = False
        self.apply(id(owner))

    def apply(self, user: object = "until the process exits") -> None:
        """Keep the patches in force until ``release(user)``. A further call patches modules imported since."""
        with lock:
            self._users.add(user)
            for patch in self.declared:
                for module in patch.modules:
                    if module in sys.modules and (patch, module) not in self._overrides:
                        self._override(patch, module)

    def apply_once_imported(self) -> None:
        """Keep the patches in force for good, also in a library that the script has yet to import."""
        import wrapt

        self.apply()
        for library in {module.partition(".")[0] for patch in self.declared for module in patch.modules}:
            wrapt.register_post_import_hook(lambda module: self.apply(), library)

    def release(self, user: object) -> None:
        with lock:
            self._users.discard(user)
            while self._overrides and not self._users:
                self._overrides.popitem()[1].undo()

    def _override(self, patch: Patch, module: str) -> None:
        *parents, name = patch.path.split(".")
        message = f"This release has no {module}.{patch.path} as we know it, so we cannot mend this: {patch.why}"
        warn = functools.partial(process_warnings.warn_once, (patch, module), message)
        try:
            owner = functools.reduce(getattr, parents, sys.modules[module])
            original = getattr(owner, name)
        except AttributeError:
            warn()
            return

        @functools.cache
        def takes(count: int, *names: str) -> bool:
            try:
                inspect.signature(patch.replacement).bind(original, *range(count), **dict.fromkeys(names))
            except TypeError:
                warn()
                return False
            return True

        def call(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            # A wrapper that someone still holds after it was undone only passes the call on.
            if self._overrides.get((patch, module)) is override and takes(len(args), *kwargs):
                return patch.replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        override: Override | bool = False  # another thread may call the wrapper as soon as it is set
        override = self._overrides[patch, module] = Override(owner, name, wrapped(original, call))


def wrapped(original: Any, replacement: Callable[..., object]) -> object:
    """Return a function or property like ``original`` that calls ``replacement(original, ...)``."""
    if isinstance(original, property):
        return original.getter(wrapped(original.fget, replacement))  # type: ignore[arg-type]

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs)

    return wrapper
