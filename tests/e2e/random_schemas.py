"""Seeded JSON Schemas, and values that may or may not fit them."""

import random

KEYS = ["a", "ab", "b", "name", "é", 'q"t', "x y", "日本", "a\\b", "t\tb"]
TEXTS = [
    "",
    "a",
    "ab",
    "1",
    "true",
    "null",
    "None",
    "é",
    "😀😀",
    "a\nb",
    "\n",
    'q"',
    " x ",
    "<b>",
    "[]",
]
NUMBERS = [0, 1, -1, 2, 7, 10, 12, 100, -35, 0.5, -0.25, 2.75, 1234567]
PATTERNS = ["^a", "b$", "^[ab1]+$", r"^\d+$", "é|😀", r"^(a|\n)b?$", "^(?!a).", '["<]', "^.{2}$"]
FORMATS = [
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
]
DIVISORS = [2, 5, 7, 0.5, 0.25, 0.1]
SCALARS = [*TEXTS, *NUMBERS, True, False, None]


def any_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.15:
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind < 0.3:
        return {key: any_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}
    return rng.choice(SCALARS)


def jumble(rng, depth=3):
    """Keywords in any mix, which may contradict each other and now and then have any value."""
    if depth == 0 or rng.random() < 0.1:
        return rng.choice([True, True, False, {}, {"$ref": "#"}, {"maxLength": 3}])
    names = ["string", "integer", "number", "boolean", "null", "array", "object"]
    makers = {
        "type": lambda: rng.sample(names, rng.randint(1, 3)),
        "enum": lambda: [any_value(rng) for _ in range(6)],
        "required": lambda: rng.sample(KEYS[:3], 2),
        "properties": lambda: {key: jumble(rng, depth - 1) for key in rng.sample(KEYS[:3], 2)},
        "items additionalProperties": lambda: jumble(rng, depth - 1),
        "anyOf allOf oneOf prefixItems": lambda: [jumble(rng, depth - 1) for _ in range(2)],
        "minLength maxLength minItems maxItems": lambda: rng.randrange(4),
        "minProperties maxProperties": lambda: rng.randrange(3),
        "not not contains propertyNames": lambda: jumble(rng, depth - 1),
        "oneOf": lambda: [jumble(rng, depth - 1) for _ in range(rng.randint(2, 3))],
        "allOf": lambda: [{key: jumble(rng, depth - 1) for key in ("if", "then", "else")}],
        "pattern": lambda: rng.choice(PATTERNS),
        "format": lambda: rng.choice(FORMATS),
        "multipleOf": lambda: rng.choice(DIVISORS),
        "uniqueItems": lambda: True,
        "patternProperties": lambda: {p: jumble(rng, depth - 1) for p in rng.sample(PATTERNS, 2)},
        "dependentRequired": lambda: {rng.choice(KEYS[:3]): rng.sample(KEYS[:3], 1)},
        "dependentSchemas": lambda: {rng.choice(KEYS[:3]): jumble(rng, depth - 1)},
        "minimum maximum exclusiveMinimum exclusiveMaximum": lambda: rng.choice(NUMBERS),
    }
    return {
        rng.choice(keywords.split()): make() if rng.random() < 0.98 else any_value(rng)
        for keywords, make in rng.choices(list(makers.items()), k=rng.randint(1, 4))
    }


class Schemas:
    """With `closed`, every object says what else it may hold and has at most one required key, so
    that qwarm's two narrowings, to declared keys and to their order, leave out nothing."""

    def __init__(self, seed, closed=False):
        self.rng = random.Random(seed)
        self.closed = closed

    def maybe(self, chance=0.5, **keywords):
        return {key: value for key, value in keywords.items() if self.rng.random() < chance}

    def string(self):
        least = self.rng.randrange(3)
        if self.rng.random() < 0.08:
            return {"format": self.rng.choice(FORMATS), "maxLength": 40}
        return {
            "maxLength": least + self.rng.randrange(5),
            **self.maybe(minLength=least),
            **self.maybe(0.2, pattern=self.rng.choice(PATTERNS)),
        }

    def number(self):
        low, high = sorted(self.rng.sample(NUMBERS, 2))
        lower = self.rng.choice(["minimum", "exclusiveMinimum"])
        upper = self.rng.choice(["maximum", "exclusiveMaximum"])
        # Python divides by 0.1 inexactly, so `closed` leaves out that last divisor.
        divisor = self.rng.choice(DIVISORS[: -1 if self.closed else None])
        return self.maybe(**{lower: low, upper: high}) | self.maybe(0.2, multipleOf=divisor)

    def array(self, depth):
        least = self.rng.randrange(3)
        first = [self.schema(depth - 1) for _ in range(self.rng.randint(1, 2))]
        return {
            "items": self.schema(depth - 1),
            "maxItems": least + self.rng.randrange(3),
            **self.maybe(minItems=least),
            **self.maybe(0.2, prefixItems=first),
            # With items of any kind, qwarm may be unable to count two different ones.
            **self.maybe(0 if self.closed and least > 1 else 0.3, uniqueItems=True),
        }

    def object(self, depth):
        keys = self.rng.sample(KEYS, self.rng.randint(1, 4))
        required = [key for key in keys if (key == "a" if self.closed else self.rng.random() < 0.6)]
        others = self.schema(0) if self.rng.random() < (0.3 if self.closed else 0.03) else False
        return {
            "properties": {key: self.schema(depth - 1) for key in keys},
            "required": required,
            **self.maybe(1 if self.closed else 0.5, additionalProperties=others),
            **self.maybe(
                0.1, patternProperties={self.rng.choice(["^ab?$", "^[bé]$"]): self.schema(0)}
            ),
            **self.maybe(0.1, minProperties=1, maxProperties=len(required) + 1),
        }

    def typed(self, types, depth):
        schema = {"type": types[0] if len(types) == 1 else types}
        for name in types:
            if name in ("array", "object"):
                schema |= getattr(self, name)(depth)
            elif name == "string":
                schema |= self.string()
            elif name in ("integer", "number"):
                schema |= self.number()
        return schema

    def schema(self, depth):
        rng = self.rng
        types = ["string", "string", "integer", "number", "boolean", "null"]
        types += ["array", "object"] * 2 * (depth > 0)
        kind = rng.random()
        if kind < 0.1:
            return {"enum": [any_value(rng, not self.closed) for _ in range(rng.randint(1, 5))]}
        if kind < 0.14:
            return {"const": any_value(rng, 2 * (not self.closed))}
        if kind < 0.2:
            return {"$ref": "#/$defs/" + rng.choice(["tree", "word"])}
        if kind < 0.23:
            return {**self.typed(["string", "number"], 0), "enum": rng.sample(SCALARS, 15)}
        if kind < 0.38 and depth > 0:
            return {"anyOf": [self.schema(depth - 1) for _ in range(rng.randint(2, 3))]}
        if kind < 0.44 and depth > 0:
            both = [rng.choice(["string", "number", "array", "object"])]
            return {"allOf": [self.typed(both, 1), self.typed(both, 1)]}
        return self.typed(sorted(set(rng.choices(types, k=rng.choice([1, 1, 1, 2, 3])))), depth)

    def with_definitions(self, schema):
        children = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
        tree = {
            "type": "object",
            "properties": {"a": {"$ref": "#/$defs/word"}, "b": children},
            "required": ["a"],
            "additionalProperties": False,
        }
        return {**schema, "$defs": {"tree": tree, "word": self.typed(["string"], 0)}}

    def document(self):
        return self.with_definitions(self.schema(3))

    def parameters(self):
        if self.rng.random() < 0.2:
            return self.with_definitions({"anyOf": [self.typed(["object"], 1) for _ in range(3)]})
        return self.with_definitions(self.typed(["object"], 2))

    def near(self, schema, root):
        """A value that follows the schema loosely."""
        rng = self.rng
        if not isinstance(schema, dict) or rng.random() < 0.04:
            return any_value(rng)
        if "$ref" in schema:
            return self.near(root["$defs"][schema["$ref"].split("/")[-1]], root)
        if branches := schema.get("anyOf") or schema.get("allOf"):
            return self.near(rng.choice(branches), root)
        if "enum" in schema or "const" in schema:
            return rng.choice(schema.get("enum") or [schema["const"]])
        kind = schema["type"] if isinstance(schema["type"], str) else rng.choice(schema["type"])
        if kind == "array":
            items = schema.get("prefixItems", []) + [schema["items"]] * 4
            return [self.near(item, root) for item in items[: rng.randrange(4)]]
        if kind == "object":
            members = (
                {rng.choice(KEYS): schema["additionalProperties"]} if rng.random() < 0.2 else {}
            )
            members |= schema["properties"]
            keys = [key for key in rng.sample(list(members), len(members)) if rng.random() < 0.7]
            return {key: self.near(members[key], root) for key in keys}
        choices = {"string": TEXTS, "boolean": [True, False], "null": [None]}
        return rng.choice(choices.get(kind, NUMBERS))
