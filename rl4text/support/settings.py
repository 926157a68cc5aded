"""The base of every section of a config, and the wording of its errors."""

import contextlib
import reprlib
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from rl4text.errors import UsageError, suggestion

Key = tuple[str | int, ...]


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def listed(value: Any) -> Any:
    """A validator for keys that take one item or a list of them."""
    return value if isinstance(value, list | tuple) else [value]


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_bool)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_no_bool)]
Count = Annotated[Whole, Field(ge=1)]


class SettingError(UsageError):
    """A mistake at one key. Whoever knows the key's file and line adds them."""

    def __init__(self, key: Sequence[str | int], problem: str) -> None:
        """`problem` is a sentence in which `{key}` stands for the dotted key."""
        super().__init__(tuple(key), problem)
        self.key: Key = tuple(key)
        self.problem = problem

    def __str__(self) -> str:
        return self.problem.replace("{key}", ".".join(map(str, self.key)) or "the config")


class Section(BaseModel):
    """Typed keys, none unknown. A validator that raises `SettingError` gives the key relative to its section."""

    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        """People write `vLLM`, `NF4` and `MLflow`."""
        if not isinstance(value, str):
            return value
        choices = _choices_in(cls.model_fields[str(info.field_name)].annotation)
        return next((choice for choice in choices if str(choice).lower() == value.lower()), value)

    @classmethod
    def parse(cls, value: Any, *where: str | int) -> Self:
        """Checks `value`, which stands at the key `where`."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            # A misspelt key is also a missing one, and the first says more.
            first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            key, problem = cls._explain(first)
            raise SettingError((*where, *key), problem) from None

    @classmethod
    def _explain(cls, details: ErrorDetails) -> tuple[Key, str]:
        section, key = cls._locate(details["loc"])
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, SettingError):
            return (*key, *cause.key), cause.problem
        given = reprlib.repr(details["input"])
        match details["type"]:
            case "extra_forbidden" | "invalid_key":
                return key, f"unknown key {{key}}. {suggestion(key[-1], section.model_fields)}"
            case "missing":
                return key, "{key} is required."
            case "model_type":
                return key, f"{{key}} should be keys and values, not {given}."
            case "value_error":
                return key, f"{{key}} {str(cause).rstrip('.')}."
        return key, f"{{key}} {details['msg'].removeprefix('Input ').removeprefix('Value ')}, not {given}."

    @classmethod
    def _locate(cls, location: Key) -> tuple[type["Section"], Key]:
        """The innermost section on pydantic's path, and that path without the names of unions' members."""
        section = cls
        inner: type[Section] | None = cls
        key: list[str | int] = []
        for part in location:
            if isinstance(part, int):
                key.append(part)
            elif inner is not None:
                key.append(part)
                section, field = inner, inner.model_fields.get(part)
                inner = next(_sections_in(field.annotation), None) if field else None
        return section, tuple(key)


def _choices_in(annotation: Any) -> Iterator[Any]:
    if typing.get_origin(annotation) is Literal:
        yield from typing.get_args(annotation)
    else:
        for argument in typing.get_args(annotation):
            yield from _choices_in(argument)


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)


class IdAndArgs(Section):
    """Something to make, and its arguments. An id alone will do."""

    id: Any
    args: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_id(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {"id": value}


@contextlib.contextmanager
def at_key(*key: Any) -> Iterator[None]:
    """Says at which key a mistake stands."""
    try:
        yield
    except SettingError:
        raise
    except UsageError as error:
        raise SettingError(key, str(error)) from None
