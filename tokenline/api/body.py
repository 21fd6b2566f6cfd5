"""The rules that every object of a request's body follows, and the wording of its errors."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokenline.api.ignored import without_indexes
from tokenline.api.replies import dump
from tokenline.errors import BadRequestError, UnsupportedError, shown
from tokenline.settings import Settings

NoOps = Mapping[str, Sequence[Any]]  # options, each with the values at which it does nothing


@dataclass
class Validation:
    """What the objects of one body share while it is validated."""

    settings: Settings
    is_strict: bool = True
    has_unknown_fields: bool = False
    num_objects_in_strings: int = 0


class Body(BaseModel):
    """A JSON object of a request. `null` means unset, and types are not coerced, but 3.0 is 3.

    Fields in `accepted` cannot change the output. Those in `no_ops` could, so they pass only at the
    values listed. The outermost object's `is_strict` says whether any other is refused or ignored.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    is_strict: ClassVar[bool] = True
    accepted: ClassVar[Collection[str]] = ()
    no_ops: ClassVar[NoOps] = {}

    @classmethod
    def parse(cls, data: Any, validation: Validation | None = None) -> Self:
        try:
            return cls.model_validate(data, context=validation)
        except ValidationError as error:
            raise invalid_field(error.errors()[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _keep_own_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        cls._check_names(data)
        fields = {name: data[name] for name in field_names(cls) if data.get(name) is not None}
        for name in _integer_fields(cls).intersection(fields):
            fields[name] = _with_integers(fields[name])
        if (unknown := next(cls._unknown_names(data), None)) is not None:
            if info.context is None or info.context.is_strict:
                fields[unknown] = data[unknown]  # one is enough to report
            else:
                info.context.has_unknown_fields = True
        return fields

    @classmethod
    def _check_names(cls, data: dict[str, Any]) -> None:
        cls._check_no_ops(data, cls.no_ops)

    @classmethod
    def _check_no_ops(cls, data: dict[str, Any], no_ops: NoOps) -> None:
        for name, allowed in no_ops.items():
            if (value := data.get(name)) is None or value in allowed:
                continue
            if name not in field_names(cls) and name not in cls.accepted:
                advice = f"leave it out or send {dump(allowed[0])}" if allowed else "leave it out"
                message = f"{name} is not supported: {advice} (got {shown(value)})"
                raise UnsupportedError(message, param=name)

    @classmethod
    def _unknown_names(cls, data: dict[str, Any]) -> Iterator[str]:
        known = _known_names(cls)
        return (name for name, value in data.items() if value is not None and name not in known)

    def unknown_fields(self, data: dict[str, Any]) -> Iterator[str]:
        """Their paths in `data`, which this was made from. A list gives the first of each name."""
        seen = set()
        for path in self._unknown_paths(data):
            if (shape := without_indexes(path)) not in seen:
                seen.add(shape)
                yield path

    def _unknown_paths(self, data: dict[str, Any]) -> Iterator[str]:
        yield from self._unknown_names(data)
        for name, attribute in field_names(type(self)).items():
            value, given = getattr(self, attribute), data.get(name)
            if given and isinstance(value, Body):
                yield from (f"{name}.{path}" for path in value._unknown_paths(given))
            elif given and isinstance(value, list) and value and isinstance(value[0], Body):
                for i, item in enumerate(value):
                    yield from (f"{name}[{i}].{path}" for path in item._unknown_paths(given[i]))


@functools.cache
def field_names(model: type[Body]) -> dict[str, str]:
    """From each field's name in JSON to its attribute."""
    return {field.alias or name: name for name, field in model.model_fields.items()}


@functools.cache
def _known_names(model: type[Body]) -> set[str]:
    return {*field_names(model), *model.accepted, *model.no_ops}


@functools.cache
def _integer_fields(model: type[Body]) -> set[str]:
    def takes_int(annotation: Any) -> bool:
        return annotation is int or any(map(takes_int, get_args(annotation)))

    return {name for name, field in model.model_fields.items() if takes_int(field.annotation)}


def _with_integers(value: Any) -> Any:
    """JSON has one type of number, and some languages write each one with a point."""
    if isinstance(value, list) and not {float, list}.isdisjoint(map(type, value)):
        return [*map(_with_integers, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def expecting(expected: str) -> WrapValidator:
    """Give a union one error, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {expected}") from None

    return WrapValidator(validate)


def invalid_field(problem: Mapping[str, Any]) -> BadRequestError:
    """One of pydantic's errors, as a message that names the field, the limit and the value."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    param = path.removeprefix(".")[:100] or None
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "extra_forbidden":
        return unknown_field(param or "")
    if problem["type"] == "missing":
        return BadRequestError(f"{param or 'a body'} is needed", param=param, code="missing_field")
    if problem["type"] == "model_type":
        reason = "should be an object"
    if param is None:
        return BadRequestError(reason)
    return BadRequestError(f"{param}: {reason} (got {shown(problem['input'])})", param=param)


def unknown_field(name: str, meant: str | None = None) -> BadRequestError:
    hint = f": did you mean {meant}?" if meant else ""
    return BadRequestError(f"unknown field {shown(name)}{hint}", param=name, code="unknown_field")
