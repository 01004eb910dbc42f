"""What `bluefog.accelerate`, `bluefog.transformers` and `bluefog.lightning` share.

They use only the public names of the frameworks. The exceptions are in `private_api.py`.
"""

from importlib.util import find_spec


def require(extra: str, *packages: str) -> None:
    """Raise unless the packages of this extra are installed."""
    for package in ("torch", *packages):
        if find_spec(package) is None:
            raise ModuleNotFoundError(
                f"bluefog.{extra} needs {package}: pip install 'bluefog-rs[{extra}]'", name=package
            )
