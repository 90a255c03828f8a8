"""Keeping a renamed attribute or keyword usable under its earlier name."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Alias:
    """A class attribute that reads the attribute `name`, on the class or on an instance."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> object:
        return getattr(owner if instance is None else instance, self.name)


class HasAliases:
    """A subclass that sets a class attribute under its `Alias` also sets it under the current name."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for earlier, alias in (item for base in cls.__mro__[1:] for item in vars(base).items()):
            if isinstance(alias, Alias) and earlier in vars(cls):
                setattr(cls, alias.name, vars(cls)[earlier])


def renamed_keywords(**new_names: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A decorator. Unlike transformers' `deprecate_kwarg`, it does not warn: the earlier names stay valid."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            for name in new_names.keys() & kwargs.keys():
                kwargs[new_names[name]] = kwargs.pop(name)
            return function(*args, **kwargs)

        return call

    return decorate
