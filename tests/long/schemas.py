"""Tasks with JSON schemas for `check_structured`. All are invented."""

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
NUMBER, TRUTH = {"type": "number"}, {"type": "boolean"}
SHORT = {"type": "string", "maxLength": 24}


def record(**properties: dict) -> dict:
    """An object with just these properties, as OpenAI's strict mode wants it."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items: dict, **limits: int) -> dict:
    return {"type": "array", "items": items, **limits}


def one_of(*values) -> dict:
    return {"enum": list(values)}


def matching(pattern: str) -> dict:
    return {"type": "string", "pattern": pattern}


POINT = {"$defs": {"point": record(x=WHOLE, y=WHOLE)}}
NODE = record(name=SHORT, child={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
PETS = [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, barks=TRUTH)]

VARIED = [
    ("Invent a person.", record(name=SHORT, age={**WHOLE, "minimum": 18, "maximum": 99})),
    (
        "Invent an address.",
        record(place=record(city=SHORT, post=record(code=matching("^[0-9]{5}$")))),
    ),
    ("Describe a line.", record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"}) | POINT),
    ("Invent a parent and a child.", {"$ref": "#/$defs/node", "$defs": {"node": NODE}}),
    ("Is 'I loved it' positive?", record(mood=one_of("positive", "negative", "neutral"))),
    ("Pick a city.", record(city=one_of("Zürich", "São Paulo", "東京", "Москва", "القاهرة"))),
    ("Greet me in Chinese.", record(问候=matching("^[一-龥]{2,6}$"))),
    ("Write a Greek word.", record(λέξη=matching("^[α-ω]{3,8}$"))),
    ("Pick two emoji.", array(one_of("🦩", "👍🏽", "🇫🇷", "e\u0301"), minItems=2, maxItems=2)),
    ("Name a French dish.", record(plat=SHORT, végétarien=TRUTH)),
    ("Invent a number plate.", record(plate=matching("^[A-Z]{2}-[0-9]{3}-[A-Z]{2}$"))),
    ("Invent a meeting.", record(day={**TEXT, "format": "date"}, host={**TEXT, "format": "ipv4"})),
    ("List some primes.", array({**WHOLE, "exclusiveMinimum": 1}, minItems=3, maxItems=5)),
    ("Give a price.", record(euros={**NUMBER, "minimum": 0.5, "maximum": 20})),
    ("Count eggs by the dozen.", record(eggs={**WHOLE, "multipleOf": 12})),
    ("Describe a pet.", {"oneOf": PETS}),
    ("Give a name and a score.", {**array(False, minItems=2), "prefixItems": [SHORT, NUMBER]}),
    ("Count fruit by name.", {"type": "object", "additionalProperties": WHOLE, "maxProperties": 2}),
    (
        "Invent a book.",
        record(title=SHORT, year={"type": ["integer", "null"]}) | {"required": ["title"]},
    ),
    (
        "Say how a chat ends.",
        record(tag={"const": '<|im_end|> "\\'}, grid=array(array(TRUTH, maxItems=2), maxItems=2)),
    ),
]
