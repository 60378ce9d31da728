"""What the tests share that hold a random model's responses to the types of a client package."""

import pydantic

# Under this bias a random model writes nothing but letters.
LETTERS = {str(byte): 100 for byte in range(ord("a"), ord("z") + 1)}
# A schema that a random model fills in a few tokens.
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


def unknown_members(value: object) -> set[str]:
    """The names of the members, at any depth, that the package's types do not declare."""
    if isinstance(value, list):
        return set().union(*map(unknown_members, value))
    if isinstance(value, pydantic.BaseModel):
        known = [getattr(value, name) for name in type(value).model_fields]
        return set(value.model_extra or {}) | unknown_members(known)
    return set()
