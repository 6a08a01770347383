"""Compares JSON documents by their keys and types alone."""


def shape(value, path=""):
    """Each key's path with the type of its value. A list's elements share one path."""
    yield path, type(value).__name__
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from shape(inner, f"{path}/{key}")
    elif isinstance(value, list):
        for element in value:
            yield from shape(element, f"{path}[]")


def lost(released, printed):
    """A null may come to hold a value, and a list of plain values, such as notes, may be empty."""
    now = set(shape(printed))
    paths = {path for path, _ in now}
    return sorted(
        (path, kind)
        for path, kind in set(shape(released)) - now
        if not (kind == "NoneType" and path in paths)
        and not (path.endswith("[]") and kind != "dict" and path not in paths)
    )
