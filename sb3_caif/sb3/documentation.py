"""Showing an algorithm's keywords in ``help`` and ``inspect.signature``, from their one definition."""

import inspect
import textwrap
from collections.abc import Collection, Mapping
from typing import Annotated, Any, get_args, get_origin

from sb3_caif.settings import Default, get_keywords, read_descriptions


def _strip_metadata(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return _strip_metadata(get_args(annotation)[0])
    options = get_args(annotation)
    return _strip_metadata(options[0]) | None if options[1:] == (type(None),) else annotation


def format_default(default: Default) -> str:
    """The value, and the one for continuous actions if it differs."""
    text = f"{default.value!r}" if not callable(default.value) else "a schedule"
    return (
        text if default.continuous in (None, default.value) else f"{text} (continuous actions: {default.continuous!r})"
    )


def describe_keywords(
    settings_type: type, parts: Collection[str], defaults: Mapping[str, Default]
) -> dict[str, tuple[Any, Default, str]]:
    """The type, the default and the meaning of each keyword that affects an agent with ``parts``."""
    descriptions = read_descriptions(settings_type)
    return {
        name: (_strip_metadata(keyword.annotation), defaults.get(name, keyword.default), descriptions[name])
        for name, keyword in get_keywords(settings_type).items()
        if keyword.applies_to(parts)
    }


def format_keywords(keywords: Mapping[str, tuple[Any, Default, str]], prefix: str = ":param ") -> str:
    """One wrapped entry for each of ``describe_keywords``."""
    entries = (
        f"{prefix}{name}: ({inspect.formatannotation(annotation).replace('collections.abc.', '')}) {description} "
        f"Default: {format_default(default)}."
        for name, (annotation, default, description) in keywords.items()
    )
    return "\n".join(textwrap.fill(entry, 116, subsequent_indent="    ") for entry in entries)


def document_keywords(cls: Any, keywords: Mapping[str, tuple[Any, Default, str]], appendix: str) -> None:
    """Add ``keywords`` to the signature and the docstring of the class ``cls``, and ``appendix`` to the docstring."""
    _, *named, variadic = inspect.signature(cls.__init__).parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default.value, annotation=annotation)
        for name, (annotation, default, _) in keywords.items()
    ]
    cls.__signature__ = inspect.Signature([*named, *added, variadic.replace(annotation=Any)])
    common = inspect.cleandoc(cls.__init__.__doc__ or "")
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\n{common}\n{format_keywords(keywords)}\n\n{appendix}"
