"""The schemas that pydantic and zod emit for varied types, each as the one field of an object."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import sys
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Tree(BaseModel, extra="forbid"):
    size: int
    children: Annotated[list["Tree"], Field(max_length=2)] = []


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


TYPES = {
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "beyond_int64": Annotated[int, Field(gt=-(2**63), lt=2**63)],
    "uint64": Annotated[int, Field(ge=0, lt=2**64)],
    "double": Annotated[float, Field(ge=-sys.float_info.max, le=sys.float_info.max)],
    "positive_double": Annotated[float, Field(gt=0, le=sys.float_info.max)],
    "share": Annotated[float, Field(ge=0, lt=1)],
    "multiple": Annotated[int, Field(multiple_of=12)],
    "decimal": decimal.Decimal,
    "text": Annotated[str, Field(min_length=2, max_length=5, examples=["ab"], deprecated=True)],
    "pattern": Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")],
    "bytes": bytes,
    "secret": pydantic.SecretStr,
    "path": pathlib.Path,
    "url": pydantic.HttpUrl,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
    "timedelta": datetime.timedelta,
    "ipv4": ipaddress.IPv4Address,
    "any_ip": pydantic.IPvAnyAddress,
    "json_text": pydantic.Json[list[int]],
    "enum": Colour,
    "literals": Literal[1, "one", None],
    "optional": bool | None,
    "tuple": tuple[bool, int],
    "set": set[bool],
    "dict": dict[str, bool],
    "dict_of_enum": dict[Colour, bool],
    "dict_of_literal": dict[Literal["a", "b"], bool],
    "dict_of_pattern": dict[Annotated[str, Field(pattern="^[a-c]{2}$")], bool],
    "dict_of_short": dict[Annotated[str, Field(max_length=3)], bool],
    "dict_of_uuid": dict[uuid.UUID, bool],
    "union": Cat | Dog | None,
    "tagged": Annotated[Cat | Dog, Field(discriminator="kind")],
    "list_of_tagged": list[Annotated[Cat | Dog, Field(discriminator="kind")]],
    "recursive": Tree,
    "any": Any,
}
ZOD = json.loads((pathlib.Path(__file__).parents[1] / "fixtures/zod/schemas.json").read_text())
EMITTED = {f"zod {name}": schema for name, schema in ZOD.items()} | {
    f"pydantic {name}": pydantic.create_model("Record", value=(kind, ...)).model_json_schema()
    for name, kind in TYPES.items()
}
