"""Keywords that are defined once, as ``TypedDict`` fields, and checked and documented from that definition."""

import ast
import difflib
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, Strict, TypeAdapter, ValidationError


def _read_number(value: Any) -> Any:
    """RL Zoo delivers sizes as floats, and YAML delivers ``3e-4`` as a string."""
    if isinstance(value, bool | np.bool_):
        raise ValueError("Input should be a number")
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def _read_limit(value: Any) -> Any:
    return value if value is None else _get_adapter(list[Weight]).validate_python(np.ravel(value).tolist())


def _read_rate(value: Any) -> Any:
    return value if callable(value) else _get_adapter(Weight).validate_python(value)


Integer = Annotated[int, BeforeValidator(_read_number)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_read_number)]
Count = Annotated[Integer, Field(ge=0)]
Size = Annotated[Integer, Field(ge=1)]
BatchSize = Annotated[Integer, Field(ge=1, le=2**16)]
Weight = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Flag = Annotated[bool, Strict()]
Limit = Annotated[float | Sequence[float] | None, PlainValidator(_read_limit)]
Rate = Annotated[float | Callable[[float], float], PlainValidator(_read_rate)]


@dataclass(frozen=True)
class Default:
    """A keyword's default, in its ``Annotated`` metadata.

    :param continuous: The default for continuous actions, if it differs.
    :param part: The keyword affects only an agent that has this part, which is named as a user would select it.
    """

    value: Any
    continuous: Any = None
    part: str | None = None

    def get_value(self, is_continuous: bool) -> Any:
        """The default for this kind of action space."""
        return self.continuous if is_continuous and self.continuous is not None else self.value


class Keyword(NamedTuple):
    """One field of a settings type."""

    annotation: Any
    default: Default

    def applies_to(self, parts: Collection[str]) -> bool:
        """Whether the keyword has an effect on an agent with these ``parts``."""
        return self.default.part is None or self.default.part in parts


_get_adapter = functools.cache(TypeAdapter)


def check_value(name: str, value: Any, annotation: Any) -> Any:
    """Return ``value`` as the type in ``annotation``, or raise a ``ValueError`` that shows ``name``."""
    try:
        return _get_adapter(annotation).validate_python(value.item() if isinstance(value, np.generic) else value)
    except ValidationError as error:
        requirement = error.errors()[0]["msg"].rpartition("should ")[2].partition(", got")[0].partition(", unable")[0]
        raise ValueError(f"{name} must {requirement}, but it is {value!r}.") from None


@functools.cache
def get_keywords(settings_type: type) -> dict[str, Keyword]:
    """The fields of a ``TypedDict`` whose annotations each end with a :class:`Default`."""
    hints = get_type_hints(settings_type, include_extras=True)
    return {name: Keyword(hint, hint.__metadata__[-1]) for name, hint in hints.items()}


def get_defaults(settings_type: type, is_continuous: bool = False) -> dict[str, Any]:
    """The default of every field."""
    return {name: keyword.default.get_value(is_continuous) for name, keyword in get_keywords(settings_type).items()}


def check_settings(settings_type: type, values: Mapping[str, Any]) -> Any:
    """Each field's entry in ``values``, checked."""
    return {name: check_value(name, values[name], one.annotation) for name, one in get_keywords(settings_type).items()}


def check_names(names: Iterable[str], keywords: Mapping[str, Keyword], parts: Collection[str]) -> None:
    """Refuse a name that is misspelt, or that belongs to a part which the agent lacks."""
    for name in names:
        if name not in keywords:
            near = difflib.get_close_matches(name, keywords, n=1)
            known = sorted(name for name, keyword in keywords.items() if keyword.applies_to(parts))
            hint = f"Did you mean '{near[0]}'?" if near else f"The known ones are: {', '.join(known)}."
            raise ValueError(f"Unknown hyperparameter '{name}'. {hint}")
        if not keywords[name].applies_to(parts):
            raise ValueError(f"'{name}' has no effect on this agent: it belongs to {keywords[name].default.part}.")


@functools.cache
def read_descriptions(settings_type: type) -> dict[str, str]:
    """The docstring under each field, which Python itself discards."""
    bases = [base for base in getattr(settings_type, "__orig_bases__", ()) if isinstance(base, type)]
    descriptions = {name: text for base in bases for name, text in read_descriptions(base).items()}
    definition = ast.parse(inspect.cleandoc("\n" + inspect.getsource(settings_type))).body[0]
    for field, following in itertools.pairwise(ast.iter_child_nodes(definition)):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            descriptions[ast.unparse(field.target)] = " ".join(ast.literal_eval(following.value).split())
    return descriptions
