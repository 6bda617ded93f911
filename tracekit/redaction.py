"""Keeping a target's credentials out of other libraries' errors, and so out of tracebacks."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

from tracekit.errors import TracekitError
from tracekit.target import Target
from tracekit.validation import split_credentials, without_credentials

_SECRET_NAME = re.compile(r"(?i)key|secret|token|pass|credential|sig|auth|connection|cookie")
_MIN_SECRET_LENGTH = 4  # a shorter one would match by chance; inside a URL it is still removed


@contextlib.contextmanager
def errors_without_secrets(target: Target) -> Iterator[None]:
    """If an error or any of its causes quotes a credential, raise a clean one with no cause."""
    try:
        yield
    except Exception as error:
        secrets = secrets_of(target)
        if target.scheme is None and not secrets:
            raise
        texts = ["".join(traceback.format_exception_only(each)) for each in _linked_errors(error)]
        if all(_redacted(text, secrets) == text for text in texts):
            raise
        clean: Exception = OSError(_redacted(f"{type(error).__name__}: {error}", secrets))
        if isinstance(error, TracekitError):
            clean = type(error)(_redacted(str(error), secrets))
        try:
            raise clean from None
        finally:
            clean.__context__ = None  # `from None` would only hide it from some reporters


def _linked_errors(error: BaseException) -> list[BaseException]:
    """Return an error with its causes, contexts and group members, which a traceback shows."""
    found = [error]
    for each in found:
        members = getattr(each, "exceptions", ()) if isinstance(each, BaseExceptionGroup) else ()
        linked = (each.__cause__, each.__context__, *members)
        found += [other for other in linked if other is not None and other not in found]
    return found


def _redacted(text: str, secrets: list[str]) -> str:
    """Return the text without these secrets, and without the credentials of any URL."""
    text = without_credentials(text)
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def secrets_of(target: Target) -> list[str]:
    """Return each credential in every spelling that a library may quote, the longest first."""
    found = list(_secret_options(target.storage_options))
    if target.scheme is not None:
        _, user, query = split_credentials(target.location)
        password = user.partition(":")[2]
        found += [f"{user}@", password, *re.split("[/?#@]", password), query]
        pairs = (parameter.partition("=") for parameter in query.split("&"))
        found += [value for name, _, value in pairs if _SECRET_NAME.search(name)]
    spellings = {each for s in found for each in (s, unquote(s), quote(s, safe=""))}
    return sorted((s for s in spellings if len(s) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def _secret_options(options: Mapping[str, object], *, all_secret: bool = False) -> Iterator[str]:
    """Yield the text of each option whose name, or whose parent's name, suggests a secret."""
    for name, value in options.items():
        is_secret = all_secret or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secret_options(value, all_secret=is_secret)
        elif is_secret and isinstance(value, str):
            yield value
