"""The public names and signatures, a line each."""

import dataclasses
import enum
import functools
import inspect
import re


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r" at 0x\w+", "", text)


def describe_class(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
        return
    if issubclass(cls, Warning):
        yield name
        return
    yield name + signature(cls)
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        yield f"{name} has {', '.join(inspect.signature(cls).parameters)}"
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tfp_bdl")]
    for initializer in [base.__init__ for base in ours if "__init__" in vars(base)][1:]:
        yield f"{name} passes on {signature(initializer)}"
    foreign = {member for base in cls.__mro__ if base not in ours for member in vars(base)}
    for member in sorted({member for base in ours for member in vars(base)} - foreign):
        value = getattr(cls, member)
        if type(inspect.getattr_static(cls, member)).__module__.startswith("sklearn"):
            continue  # scikit-learn adds its routing of metadata to each subclass.
        if member[0] != "_" and isinstance(value, property | functools.cached_property):
            yield f"{name}.{member}"
        elif member[0] != "_" and callable(value):
            yield f"{name}.{member}{signature(value)}"


def describe(module):
    for short in sorted(module.__all__):
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from describe(value)
        elif inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield name + (signature(value) if callable(value) else "")
