"""Replaces attributes of a framework's classes and modules. Each front end lists its patches in one table."""

import functools
from typing import Any, Callable, Dict, Iterable, NamedTuple, Sequence, Tuple


class Patch(NamedTuple):
    """One row of a patch table.

    Attributes:
        owner: The class or module.
        attribute: The name of its method or function.
        wrapper: Called as `wrapper(original, *args, **kwargs)` in its place.
        purpose: Why the patch is needed.
        aliases: Other modules that export the same function, and must export the wrapped one.
        is_new: Whether `owner` lacks the attribute. `wrapper` itself then becomes the attribute.
    """

    owner: object
    attribute: str
    wrapper: Callable[..., Any]
    purpose: str
    aliases: Sequence[object] = ()
    is_new: bool = False


_installed_patches: Dict[Tuple[int, str], Patch] = {}  # by the owner's id and the attribute


def wrap_method(owner: object, attribute: str, wrapper: Callable[..., Any]) -> None:
    """Makes calls of `owner.<attribute>` go through `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, attribute)
    setattr(owner, attribute, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def install_patches(patches: Iterable[Patch]) -> None:
    """Installs the patches that are not installed yet, for the life of the process.

    Raises:
        RuntimeError: If two patches have the same target and different wrappers.
    """
    for patch in patches:
        target = (id(patch.owner), patch.attribute)
        if target in _installed_patches:
            if _installed_patches[target].wrapper != patch.wrapper:
                raise RuntimeError(f"{patch.attribute!r} of {patch.owner!r} has two patches; merge their wrappers")
            continue
        if patch.is_new:
            setattr(patch.owner, patch.attribute, patch.wrapper)
        else:
            wrap_method(patch.owner, patch.attribute, patch.wrapper)
        for module in patch.aliases:
            setattr(module, patch.attribute, getattr(patch.owner, patch.attribute))
        _installed_patches[target] = patch
