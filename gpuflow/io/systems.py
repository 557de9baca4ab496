"""Has fsspec make the file system of a URL, with the client's settings and nothing stale."""

import logging
import re
import threading
import uuid
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.registry import known_implementations

from gpuflow_workers.support import urls
from gpuflow_workers.support.urls import Redacted

from .files import Location

_CACHES = ("simplecache", "filecache", "blockcache", "cached")

for _logger in ("fsspec", "fsspec.http", "fsspec.cached"):  # They log each URL as it is.
    logging.getLogger(_logger).addFilter(urls.redact_record)


@dataclass(frozen=True)
class Address:
    """All that any process needs to find what the client means by a path or URL."""

    url: Redacted
    settings: dict[str, dict[str, Any]] = field(repr=False, compare=False)
    """The client's fsspec settings for each protocol of the URL. They may hold credentials."""
    reading: uuid.UUID = field(default_factory=uuid.uuid4)
    """Listings and downloads are kept for one reading only, since the files may change."""

    def resolve(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """The file system, and the path within it."""
        return _resolved(self, threading.get_ident())  # Some file systems are not thread-safe.


def address_of(location: Location) -> Address:
    """A local path is made absolute, as the workers have their own working folder and home."""
    *wrappers, last = urls.links(Redacted(location).whole)
    protocol, path = fsspec.core.split_protocol(last)
    if protocol is None or protocol in LocalFileSystem.protocol:
        last = "file://" * bool(wrappers) + make_path_posix(path)
    elif re.search(r"[/?#\[\]]", urls.user_of(last)):
        raise ValueError("percent-encode the marks in the URL's password, as %2F for a slash")
    elif urls.is_web(last):
        last = percent_encoded(last)
    chain = [*wrappers, last]
    return Address(Redacted("::".join(chain)), {p: _settings(p) for p in map(_protocol, chain)})


def percent_encoded(url: str) -> str:
    """What is encoded already stays as it is, since a signature covers the very characters."""
    return quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", url), safe="%/:?#[]@!$&'()*+,;=")


def _protocol(link: str) -> str:
    named = "://" in link or link in known_implementations
    return link.partition("://")[0].lower() if named else "file"


def _settings(protocol: str) -> dict[str, Any]:
    """A protocol's settings with its aliases', as s3's for s3a. Its package is not imported."""
    kind = known_implementations.get(protocol, {}).get("class")
    aliases = [name for name, known in known_implementations.items() if known["class"] == kind]
    found = (fsspec.config.conf.get(name, {}) for name in [*aliases, protocol])
    return {key: value for settings in found for key, value in settings.items()}


def _options(protocol: str, settings: dict[str, Any]) -> dict[str, Any]:
    if protocol in _CACHES:
        return settings | {"cache_storage": "TMP", "skip_instance_cache": True}
    if protocol in ("http", "https"):
        # URLs go as they are given, and bytes come as they are stored.
        session: dict[str, Any] = {"auto_decompress": False, "requote_redirect_url": False}
        session |= settings.get("client_kwargs", {})
        session["headers"] = {"Accept-Encoding": "identity"} | dict(session.get("headers", {}))
        return settings | {"encoded": True, "client_kwargs": session}
    return dict(settings)


def serves_ranges(system: fsspec.AbstractFileSystem, path: str) -> bool:
    """Servers need not say so, and some say so falsely, so one range is asked for."""
    if not urls.is_web(path) or getattr(system, "local_file", False):
        return True
    with system.open(path, cache_type="none") as stream:
        try:
            stream.seek(1)
            stream.read(1)
        except ValueError:
            return False
    return True


@lru_cache(maxsize=32)
def _resolved(address: Address, thread: int) -> tuple[fsspec.AbstractFileSystem, str]:
    def resolve(chain: list[str]) -> tuple[fsspec.AbstractFileSystem, str]:
        options = {p: _options(p, address.settings.get(p, {})) for p in map(_protocol, chain)}
        if urls.is_web(chain[0]):  # fsspec would take two colons in it for a chain.
            return fsspec.filesystem("http", **options[_protocol(chain[0])]), chain[0]
        return fsspec.url_to_fs("::".join(chain), **options)

    chain = urls.links(address.url.whole)
    system, path = resolve(chain[-1:])
    if not urls.is_web(chain[-1]) and (user := urls.user_of(chain[-1])) and user in path:
        raise ValueError(
            f"{_protocol(chain[-1])} takes no credentials in its URL; put them in fsspec's settings"
        )
    system.invalidate_cache()  # fsspec shares this instance, and it remembers what it has listed.
    if len(chain) == 1:
        return system, path
    if _protocol(chain[-2]) not in _CACHES and not serves_ranges(system, path):
        chain.insert(-1, "simplecache")  # An archive's file system must be able to seek.
    return resolve(chain)
