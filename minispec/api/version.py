"""The version of the installed package."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("minispec")
    except metadata.PackageNotFoundError:
        return "(not installed)"
