"""The pydantic base class of all settings, their number types, and the registry of methods."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from importlib.metadata import entry_points
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, ClassVar, Generic, Self, SupportsIndex, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    SerializerFunctionWrapHandler,
    Strict,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, PydanticKnownError

from mixlab.docstrings import field_descriptions
from mixlab.errors import InputError, hint
from mixlab.plugin_source import source_digest
from mixlab.usercode.calls import in_folder
from mixlab.usercode.errors import CodeError, UntrustedCodeError, shown_name
from mixlab.usercode.importer import import_code, owner_of
from mixlab.usercode.reads import strings_in
from mixlab.usercode.scope import active_scope
from mixlab.usercode.snapshot import Code

MAX_COUNT = 10**15

_COUNT = re.compile(r"(\d[\d_]{0,30}(?:\.\d{1,30})?(?:e\+?\d{1,2})?) ?([kmbt]?)", re.IGNORECASE)
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def _whole_number(value: object) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and (match := _COUNT.fullmatch(value)):
        number = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2].lower()]
        if number == int(number):
            return int(number)
    raise ValueError(f"{value!r} is not a whole number. Write it like 512, 150k, 2e6 or 1.5B.")


def count_or_real(value: object) -> object:
    """Parse a count such as `150k` for a setting that also takes fractions."""
    return _whole_number(value) if isinstance(value, str) else value


def _text(value: object) -> object:
    return str(value) if type(value) is int else value


def _within(least: int, value: object) -> int:
    """Parse a count and check its range. Bounds in a `Field` would replace a setting's own."""
    if (number := _whole_number(value)) < least:
        raise PydanticKnownError("greater_than_equal", {"ge": least})
    if number > MAX_COUNT:
        raise PydanticKnownError("less_than_equal", {"le": MAX_COUNT})
    return number


Whole = Annotated[int, BeforeValidator(lambda value: _within(0, value))]
Count = Annotated[int, BeforeValidator(lambda value: _within(1, value))]
Real = Annotated[float, Strict()]
Flag = Annotated[bool, Strict()]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]


def format_count(number: float) -> str:
    """Format a count as people write it: 150k, 2.05M, 132B."""
    for suffix in "TBMk":
        scaled = number / _SUFFIXES[suffix.lower()]
        if scaled >= 0.9995:
            return f"{scaled:.3g}{suffix}" if scaled < 999.5 else f"{scaled:,.0f}{suffix}"
    return f"{number:.0f}"


def error_at(where: tuple[str, ...], message: str, kind: str = "setting") -> PydanticCustomError:
    """Return a validation error that points at a key inside the value being validated."""
    return PydanticCustomError(kind, "{message}", {"where": where, "message": message})


@dataclass(frozen=True)
class FirstFormat:
    """Annotates a setting whose default is not how the first stored format behaved.

    Keys leave a setting out at this value, and stored settings that lack it are read with it. So
    a default can be changed, or a setting added, without changing the meaning of anything stored.
    """

    value: Any


def added_setting(default: Any, **limits: Any) -> Any:
    """Declare a setting that the first stored format lacks. At its default it is not stored."""
    return Field(default=default, exclude_if=lambda value: value == default, **limits)


_READING_STORED = ContextVar("reading stored settings", default=False)


class Settings(BaseModel):
    """Frozen settings, which refuse keys that they do not know."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            known = cls._keys()
            for key in value:
                if key not in known:
                    raise error_at((key,), f"unknown key. {hint(str(key), known)}", "unknown_key")
            if _READING_STORED.get():
                return {**cls.implied_by(value), **value}
        return value

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler, /
    ) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for name, text in field_descriptions(cls).items():
            properties.get(cls.model_fields[name].alias or name, {}).setdefault("description", text)
        return schema

    @classmethod
    @cache
    def _keys(cls) -> tuple[str, ...]:
        return tuple(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def from_stored(cls, stored: object) -> Self:
        """Read settings that mixlab stored, and fill in the values that they ran with."""
        token = _READING_STORED.set(True)
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            for cause in (detail.get("ctx", {}).get("error") for detail in error.errors()):
                if isinstance(cause, CodeError | UntrustedCodeError):
                    raise cause from None
            raise
        finally:
            _READING_STORED.reset(token)

    @classmethod
    def implied_by(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return what stored settings mean by leaving a key out, where the default differs."""
        return {
            field.alias or name: first
            for name, field in cls.model_fields.items()
            if (first := cls.first_format(name)) != field.get_default(call_default_factory=True)
        }

    @classmethod
    @cache
    def first_format(cls, name: str) -> Any:
        """Return the value of a setting that behaves as the first stored format did."""
        field = cls.model_fields[name]
        declared = (each.value for each in field.metadata if isinstance(each, FirstFormat))
        return _in_first_format(next(declared, field.get_default(call_default_factory=True)))


def _in_first_format(default: Any) -> Any:
    """Return a default with the first format's values in any settings that it contains."""
    if isinstance(default, tuple):
        return tuple(map(_in_first_format, default))
    if not isinstance(default, Settings):
        return default
    unset = type(default).model_fields.keys() - default.model_fields_set
    changed = {
        name: first
        for name in unset
        if (first := default.first_format(name)) != getattr(default, name)
    }
    return default.model_copy(update=changed) if changed else default


CODE_DIGEST = "code_digest"
"""The key under which a stored method names the snapshot of the file that defines it."""


class Method(Settings):
    """The base class of a method, such as a layout or a policy. A study names it by its `kind`."""

    kind: str
    version: ClassVar[int] = 1
    """Raise it when a change alters the method's results, so that cached steps run again."""
    code_digest: ClassVar[str | None] = None
    """For a plug-in, the digest of its code as this process imported it."""
    repeats: ClassVar[bool] = False
    """Whether a list may have several methods of this kind."""
    per_batch: ClassVar[tuple[str, ...]] = ()
    """The functions that training compiles or calls from its threads. A researcher's versions of
    all others run with their snapshot as the working directory."""

    @property
    def stored_name(self) -> str | None:
        """The plain word that stands for the method in keys, if its setting was once a word."""
        return None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if owner := owner_of(cls.__module__):
            cls.code_digest = owner.key
            owner.classes.append(cls)
            ours = (base for base in cls.__mro__ if not owner_of(base.__module__))
            for name in {name for base in ours for name in vars(base)}.difference(cls.per_batch):
                if isinstance(own := vars(cls).get(name), FunctionType) and name[:2] != "__":
                    setattr(cls, name, in_folder(owner.working_folder, own))
        elif cls.__module__.partition(".")[0] != "mixlab":
            cls.code_digest = source_digest(cls.__module__)

    @property
    def own_code(self) -> Code | None:
        """The snapshot of the researcher's file that defines the method, if one does."""
        owner = owner_of(type(self).__module__)
        return owner.code if owner else None

    def plugin_identity(self) -> tuple[str, str] | None:
        """Return the name and the digest of the method's code, unless that is mixlab's."""
        cls, owner = type(self), owner_of(type(self).__module__)
        if not cls.code_digest:
            return None
        return (
            f"{shown_name(owner.code.entry) if owner else cls.__module__}:{cls.__qualname__}",
            cls.code_digest,
        )

    def as_keyed(self) -> Self:
        """Return a plug-in's settings as they enter a key."""
        return self

    @model_serializer(mode="wrap")
    def _name_its_code(self, handler: SerializerFunctionWrapHandler) -> Any:
        if code := self.own_code:
            return handler(self) | {CODE_DIGEST: code.digest}
        return self.stored_name or handler(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle a researcher's class by its snapshot, which a worker can fetch and import."""
        if not (owner := owner_of((cls := type(self)).__module__)):
            return super().__reduce_ex__(protocol)
        return _empty_method, (owner.code, _class_identity(cls)), self.__getstate__()


def _kind_of(cls: type[Method]) -> str:
    return str(cls.model_fields["kind"].default)


def _class_identity(cls: type[Method]) -> tuple[str, str, str]:
    return cls.__module__, cls.__qualname__, _kind_of(cls)


def _empty_method(code: Code, identity: tuple[str, str, str]) -> Method:
    classes: list[type[Method]] = import_code(code).classes
    return object.__new__(next(cls for cls in classes if _class_identity(cls) == identity))


def _declares_kind(cls: type[Method]) -> bool:
    return "kind" in inspect.get_annotations(cls) and not cls.model_fields["kind"].is_required()


M = TypeVar("M", bound=Method)


def _validate(member: type[M], validate: Callable[[object], M], settings: Mapping[str, Any]) -> M:
    """Build a method. A researcher's validators may read files, and its settings may name some."""
    if not (owner := owner_of(member.__module__)):
        return validate(settings)
    owner.guard.check_strings(strings_in(settings), f"'{_kind_of(member)}'")
    method: M = in_folder(owner.working_folder, validate)(settings)
    return method


class Family(Generic[M]):
    """The registry of one type of method.

    It has the built-in kinds, those of installed packages, and those of the current study's
    `plugins`. A package adds one with an entry point in the group `mixlab.<name>`.
    """

    def __init__(self, name: str, *members: type[M], base: type[Any] | None = None) -> None:
        """`base` is by default the nearest class without a `kind` that all members share."""
        self.name = name
        self.builtin = {_kind_of(member): member for member in members}
        self.base: type[Any] = base or next(
            cls
            for cls in members[0].__mro__
            if all(issubclass(each, cls) for each in members) and not _declares_kind(cls)
        )
        FAMILIES[name] = self

    @cached_property
    def members(self) -> dict[str, type[M]]:
        """The built-in and installed kinds, which every study has."""
        members = dict(self.builtin)
        for point in entry_points(group=f"mixlab.{self.name}"):
            member = point.load()
            if members.setdefault(kind := _kind_of(member), member) is not member:
                raise InputError(f"Two {self.name} are called '{kind}'. Rename {point.value}.")
        return members

    @property
    def kinds(self) -> dict[str, type[M]]:
        """Every kind that the current study can name."""
        return self.members | self.from_files()

    def from_files(self, plugins: Sequence[Code] | None = None) -> dict[str, type[M]]:
        """Return the kinds that these files define, by default the current study's `plugins`."""
        found: dict[str, type[M]] = {}
        places: dict[str, tuple[Path, str]] = {}
        for code in active_scope().plugins if plugins is None else plugins:
            imported = import_code(code)
            for cls in imported.classes:
                if not (issubclass(cls, self.base) and _declares_kind(cls)):
                    continue
                kind, file = _kind_of(cls), imported.file_of(cls)
                # Two plug-ins may import one class. It then belongs to the file that defines it.
                place = (code.places.get(file, Path(file)), cls.__qualname__)
                if kind in self.members or places.setdefault(kind, place) != place:
                    raise CodeError(
                        f"Two {self.name} are called '{kind}'. Give {cls.__qualname__} in "
                        f"{shown_name(file)} another `kind`."
                    )
                if kind not in found or file == code.entry:
                    found[kind] = cls
        return found

    def parse(self, value: object) -> object:
        """Build the method that a bare kind, or a mapping with a `kind`, describes."""
        if isinstance(value, Method):
            return value
        settings = {"kind": value} if isinstance(value, str) else value
        if not isinstance(settings, Mapping) or not isinstance(settings.get("kind"), str):
            raise ValueError(f"needs a `kind`. Use one of: {', '.join(self.kinds)}.")
        member, settings = self._member(settings)
        return _validate(member, member.model_validate, settings)

    def from_stored(self, stored: Mapping[str, Any]) -> M:
        """Read a method that mixlab stored, with the values that it ran with."""
        member, settings = self._member(stored)
        return _validate(member, member.from_stored, settings)

    def _member(self, settings: Mapping[str, Any]) -> tuple[type[M], Mapping[str, Any]]:
        """Return the class that the settings name, and the settings that this class takes."""
        kind, digest = settings["kind"], settings.get(CODE_DIGEST)
        if kind in self.builtin or (digest is None and kind in self.members):
            return self.members[kind], settings
        kinds = self.from_files(None if digest is None else [active_scope().find(digest, kind)])
        if kind not in kinds:
            raise ValueError(f"unknown kind '{kind}'. {hint(kind, self.members | kinds)}")
        if missing := " and ".join(f"`{name}`" for name in sorted(kinds[kind].__abstractmethods__)):
            raise CodeError(f"the class {kinds[kind].__qualname__} lacks {missing}. Define it.")
        return kinds[kind], {key: value for key, value in settings.items() if key != CODE_DIGEST}


FAMILIES: dict[str, Family[Any]] = {}
"""Every family that has been imported, by its name."""


def methods_in(value: object) -> Iterator[Method]:
    """Yield every method in some settings, except in fields that are neither stored nor keyed."""
    if isinstance(value, Method):
        yield value
    if isinstance(value, Settings):
        fields = type(value).model_fields
        value = tuple(item for name, item in value if not fields[name].exclude)
    for item in value if isinstance(value, tuple) else ():
        yield from methods_in(item)


def without_code(stored: Any) -> Any:
    """Return stored settings without the methods that need a researcher's code.

    Defaults take their place when the result is read, so a reader must use only other settings.
    """

    def is_plain(item: object) -> bool:
        return not (isinstance(item, dict) and CODE_DIGEST in item)

    if isinstance(stored, dict):
        return {key: without_code(item) for key, item in stored.items() if is_plain(item)}
    return [*map(without_code, filter(is_plain, stored))] if isinstance(stored, list) else stored


def as_list(value: object) -> object:
    """Turn a single entry into a list, and `null`, `false` or `none` into an empty one."""
    if value is None or value is False or value == "none":
        return []
    return [value] if isinstance(value, str | Mapping) else value
