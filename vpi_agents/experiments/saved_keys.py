"""Maps the keys of a run directory's JSON files to attributes, so that renaming an attribute changes no file."""

from collections.abc import Mapping
from typing import Any


class SavedKeys:
    """The saved keys of one dataclass. A released key must never change.

    same: space-separated keys whose attributes have the same name.
    renamed: the other keys, as key="attribute".
    """

    def __init__(self, same: str, **renamed: str) -> None:
        self.attribute_by_key = {key: key for key in same.split()} | renamed

    def encode_fields(self, instance: Any) -> dict[str, Any]:
        """Return the attributes of `instance` by saved key."""
        return {key: getattr(instance, attribute) for key, attribute in self.attribute_by_key.items()}

    def decode_fields(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of `saved` by attribute name. An unknown key raises KeyError."""
        return {self.attribute_by_key[key]: value for key, value in saved.items()}
