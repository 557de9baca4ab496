"""Keeps the secrets of a URL, which are its user, password and query, out of all that is shown."""

import logging
import os
import re

# The second form is a password with a raw slash, as a key of AWS may have.
_USER = re.compile(r"(?<=://)(?:[^/?#]*|(?![^/]*:\d+/)[^/:\[]+:.*?)@(?![^/?#]*@)")
_WEB_QUERY = re.compile(r"[?#].*", re.DOTALL)
# Elsewhere than on the web, a question mark may belong to a glob.
_OTHER_QUERY = re.compile(r"\?[\w.-]+=.*", re.DOTALL)
_URL_IN_TEXT = re.compile(r"""\b\w+://\S*[^\s'":,)>]""")


class Redacted(str):
    """A path or URL less its secrets. As a string, it is safe in any message, label or log."""

    whole: str
    """What was given, for opening the file."""

    def __new__(cls, location: str | os.PathLike[str]) -> "Redacted":
        whole = location.whole if isinstance(location, Redacted) else os.fspath(location)
        self = super().__new__(cls, "::".join(map(_without_secrets, links(whole))))
        self.whole = whole
        return self


def links(url: str) -> list[str]:
    """Those of a chain such as zip://edges.csv::https://host/graphs.zip."""
    *wrappers, last = re.split("::", url)
    # No other file system can stand behind a web address, which may itself hold two colons.
    web = next((k for k, link in enumerate(wrappers) if is_web(link)), len(wrappers))
    return [*wrappers[:web], "::".join([*wrappers[web:], last])]


def is_web(link: str) -> bool:
    return link.lower().startswith(("http://", "https://"))


def user_of(link: str) -> str:
    """The `ann:secret@` of a URL, or an empty string."""
    found = _USER.search(link)
    return found[0] if found and found.start() == link.index("://") + 3 else ""


def _without_secrets(link: str) -> str:
    if "://" not in link:
        return link
    return (_WEB_QUERY if is_web(link) else _OTHER_QUERY).sub("", link.replace(user_of(link), ""))


def redact(text: str) -> str:
    """Another library's words, less the secrets of the URLs that it quotes."""
    return _URL_IN_TEXT.sub(lambda url: Redacted(url[0]), text)


def redact_record(record: logging.LogRecord) -> bool:
    """A filter for another library's logger."""
    record.msg, record.args = redact(record.getMessage()), ()
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        record.exc_text, record.exc_info = redact(text), None
    return True
