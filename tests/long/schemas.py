"""Tasks with JSON schemas for the tools that check and time structured output. All are invented."""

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

EXTRACTIONS = [
    (
        "Marta Lindqvist, 41, has been a structural engineer at Norrbro in Uppsala since 2016.",
        record(name=TEXT, age=WHOLE, occupation=TEXT, employer=TEXT, city=TEXT, start_year=WHOLE),
    ),
    (
        "Order 5832: two desk lamps at $24.50 each and one office chair at $139. It has been paid.",
        record(
            order_id=WHOLE,
            items=array(record(product=TEXT, quantity=WHOLE, unit_price=NUMBER)),
            paid=TRUTH,
        ),
    ),
    (
        "The budget review is on 12 March 2025 in room Cedar. Priya, Tom and Elena will attend.",
        record(title=TEXT, date={**TEXT, "format": "date"}, room=TEXT, attendees=array(TEXT)),
    ),
    (
        "I give the Aero kettle four stars. It boils quickly and looks good, but the lid is stiff.",
        record(
            product=TEXT,
            rating=WHOLE,
            sentiment=one_of("positive", "negative", "mixed"),
            pros=array(TEXT),
            cons=array(TEXT),
        ),
    ),
    (
        "Flight KL 1603 leaves Amsterdam at 09:45 from gate D12 and lands in Rome at 12:05.",
        record(
            flight_number=TEXT,
            departure=record(city=TEXT, time=TEXT, gate=TEXT),
            arrival=record(city=TEXT, time=TEXT),
        ),
    ),
    (
        "Urgent, from Daniel Okafor (daniel@example.com): the checkout page crashes in Firefox.",
        record(
            reporter=record(name=TEXT, email=TEXT),
            priority=one_of("low", "normal", "urgent"),
            browser=TEXT,
            summary=TEXT,
        ),
    ),
]


def extraction(text: str, schema: dict) -> list[dict]:
    """A chat that names the keys, so that it can be answered without the grammar too."""
    keys = ", ".join(schema["properties"])
    return [{"role": "user", "content": f"Extract a JSON object with the keys {keys}.\n\n{text}"}]
