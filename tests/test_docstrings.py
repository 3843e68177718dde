"""Every public name has a docstring, and that describes each of its arguments."""

import dataclasses
import inspect
import re

import pytest

import quotorch


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("quotorch.")


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def implements_an_interface(cls, name, function):
    """Whether torch, geoopt or a base of ours has this method with the same arguments, and documents it."""
    inherited = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    theirs = [one for one in inherited if not is_ours(one) or (one.__doc__ and not function.__doc__)]
    return any(callable(one) and set(arguments(function)) <= set(arguments(one)) for one in theirs)


def public_members(cls):
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        ours = not name.startswith("_") and inspect.isroutine(function) and is_ours(function)
        if ours and not implements_an_interface(cls, name, function):
            yield name, function


def public_things(module):
    for name in module.__all__:
        path, thing = f"{module.__name__}.{name}", getattr(module, name)
        yield path, thing
        if inspect.ismodule(thing):
            yield from public_things(thing)
        elif inspect.isclass(thing):
            yield from ((f"{path}.{member}", function) for member, function in public_members(thing))


def described(docstring, section):
    """The names that a Google-style section describes."""
    body = re.search(rf"^{section}:\n((?:    .*\n?)+)", docstring, flags=re.M)
    return re.findall(r"^    \*{0,2}(\w+): +\S", body[1], flags=re.M) if body else []


THINGS = dict(public_things(quotorch))


@pytest.mark.parametrize("name", THINGS)
def test_is_documented(name):
    thing = THINGS[name]
    assert thing.__doc__, f"{name} has no docstring"
    docstring = inspect.cleandoc(thing.__doc__)
    if inspect.ismodule(thing):
        return
    function = thing.__init__ if inspect.isclass(thing) else thing
    section = "Attributes" if dataclasses.is_dataclass(thing) else "Args"
    expected = arguments(function) if is_ours(function) or dataclasses.is_dataclass(thing) else []
    assert sorted(described(docstring, section)) == sorted(expected), f"{name}: its `{section}:` section"
