"""Holding JSON to the types of a client package, which builds its objects without checking them."""

import pydantic


def unknown_members(value: object) -> set[str]:
    """The names of the members, at any depth, that the package's types do not declare."""
    if isinstance(value, list):
        return set().union(*map(unknown_members, value))
    if isinstance(value, pydantic.BaseModel):
        known = [getattr(value, name) for name in type(value).model_fields]
        return set(value.model_extra or {}) | unknown_members(known)
    return set()
