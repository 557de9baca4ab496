"""What runs beside one device. Nothing here imports `gpuflow`."""

import hashlib
from importlib.util import find_spec
from pathlib import Path

__version__ = "0.1.0"


def _source_digest() -> str:
    """Of the modules of both packages, as they are when this process starts to load them."""
    digest = hashlib.sha256()
    for package in filter(None, map(find_spec, ("gpuflow", __name__))):
        for folder in package.submodule_search_locations or ():
            for path in sorted(Path(folder).rglob("*.py")):
                if path.stem.isidentifier():  # not an editor's copy or lock
                    digest.update(path.read_bytes())
    return digest.hexdigest()


__digest__ = _source_digest()
