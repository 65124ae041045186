"""A request's key, and the fingerprint that a repeat must match."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from itertools import chain, groupby
from operator import itemgetter
from tempfile import SpooledTemporaryFile
from typing import IO
from urllib.parse import unquote_to_bytes

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest

LONGEST_KEY = 255
CHUNK = 64 * 1024
MOST_NAMES = 10_000

# It is a credential, and differs each time that the form is shown.
CSRF_FIELD = b"csrfmiddlewaretoken"

_STRING = r'"((?:[ !#-\[\]-~]|\\["\\])*)"'
_PARAMETER = rf"; *[a-z*][a-z0-9_.*-]*(?:=(?:{_STRING}|[!#-+\--:<-~]+))?"
_QUOTED_KEY = re.compile(rf"{_STRING}(?:{_PARAMETER})*")
# No comma, which is what joins two headers.
_BARE_KEY = re.compile(r"[!#-+\--~][ -+\--~]*")
_PART_NAME = re.compile(
    rb'^content-disposition:[^\n]*?; *name="?([^"\r\n;]*)', re.IGNORECASE | re.MULTILINE
)


class UnreadableBody(Exception):
    pass


def parse_key(header: str) -> str | None:
    """The key, from a structured-field string or as it stands. None if it is malformed."""
    header = header.strip(" \t")
    if quoted := _QUOTED_KEY.fullmatch(header):
        header = re.sub(r"\\(.)", r"\1", quoted[1])
    elif not _BARE_KEY.fullmatch(header):
        return None
    return header if 0 < len(header) <= LONGEST_KEY else None


class _Fields:
    """A digest in which the order of fields counts only among those of one name."""

    def __init__(self) -> None:
        self._by_name: defaultdict[bytes, hashlib._Hash] = defaultdict(hashlib.sha256)

    def add(self, name: bytes, content: Iterable[bytes]) -> None:
        if name == CSRF_FIELD:
            return
        name = hashlib.sha256(name).digest()
        digest = hashlib.sha256(name)
        for chunk in content:
            digest.update(chunk)
        has_room = name in self._by_name or len(self._by_name) < MOST_NAMES
        self._by_name[name if has_room else b""].update(digest.digest())

    def hexdigest(self) -> str:
        digests = sorted(digest.digest() for digest in self._by_name.values())
        return hashlib.sha256(b"".join(digests)).hexdigest()


def fingerprint(request: HttpRequest, files: ExitStack) -> str:
    """Leaves the body for the view to read, perhaps from a file that it adds to `files`."""
    fields = _Fields()
    if hasattr(request, "_body") or not request._read_started:
        body = _rewindable(request, files)
        _add_body(fields, request, body)
        body.seek(0)
    elif request.content_type == "multipart/form-data" and hasattr(request, "_files"):
        _add_parsed(fields, request)
    else:
        raise ImproperlyConfigured(
            "The request's stream was read before IdempotencyMiddleware ran. Read request.body"
            " instead, or list IdempotencyMiddleware earlier."
        )
    query = request.META.get("QUERY_STRING", "")
    return json.dumps(
        [request.method, request.path, query, request.content_type, fields.hexdigest()]
    )


def _rewindable(request: HttpRequest, files: ExitStack) -> IO[bytes]:
    # Django has no public way to read a body twice, except to hold it all in memory.
    if hasattr(request, "_body"):
        return BytesIO(request._body)
    stream: IO[bytes] = request._stream
    if getattr(stream, "seekable", bool)():
        return stream
    copy = files.enter_context(
        SpooledTemporaryFile(16 * CHUNK, dir=settings.FILE_UPLOAD_TEMP_DIR)  # noqa: SIM115
    )
    while chunk := _receive(stream):
        copy.write(chunk)
    length = str(request.META.get("CONTENT_LENGTH"))
    # Or the key would be bound to half a request, and refuse the whole one.
    if length.isdecimal() and copy.tell() < int(length):
        raise UnreadableBody("The request's body did not arrive whole.")
    if copy.tell():
        request._stream = request.META["wsgi.input"] = copy
    copy.seek(0)
    return copy


def _receive(stream: IO[bytes]) -> bytes:
    try:
        return stream.read(CHUNK)
    except OSError:
        raise UnreadableBody("The request's body did not arrive whole.") from None


def _add_body(fields: _Fields, request: HttpRequest, body: IO[bytes]) -> None:
    chunks = iter(partial(body.read, CHUNK), b"")
    boundary = request.content_params.get("boundary")
    if request.content_type.startswith("multipart/") and boundary:
        delimiter = b"\n--" + boundary.encode(errors="replace")
        for head, rest in _split(chain([b"\r\n"], chunks), delimiter):
            # What comes before the first part and after the last is only padding.
            if len(head) >= CHUNK or head.strip() not in (b"", b"--"):
                name = _PART_NAME.search(head.partition(b"\r\n\r\n")[0])
                fields.add(name[1] if name else b"", chain([head], rest))
    elif request.content_type == "application/x-www-form-urlencoded":
        for head, rest in _split(chunks, b"&"):
            if len(head) >= CHUNK:
                fields.add(b"", chain([b"encoded", head], rest))
            elif head:
                name_part, _, value = head.replace(b"+", b" ").partition(b"=")
                fields.add(unquote_to_bytes(name_part), [b"decoded", unquote_to_bytes(value)])
    else:
        fields.add(b"", chunks)


def _split(chunks: Iterable[bytes], delimiter: bytes) -> Iterator[tuple[bytes, Iterator[bytes]]]:
    """Each part between delimiters: all of it or at least its first CHUNK, and the rest."""

    def numbered() -> Iterator[tuple[int, bytes]]:
        number, tail = 0, b""
        for chunk in chunks:
            *ended, tail = (tail + chunk).split(delimiter)
            for piece in ended:
                yield number, piece
                number += 1
            # The end of a chunk may be the start of a delimiter.
            yield number, tail[: -len(delimiter)]
            tail = tail[-len(delimiter) :]
        yield number, tail

    for _, group in groupby(numbered(), itemgetter(0)):
        pieces = (piece for _, piece in group)
        head = b""
        while len(head) < CHUNK and (piece := next(pieces, None)) is not None:
            head += piece
        yield head, pieces


def _add_parsed(fields: _Fields, request: HttpRequest) -> None:
    """For an upload that something before us has parsed, which uses the stream up."""
    for name, values in request.POST.lists():
        for value in values:
            fields.add(name.encode(), [b"field", value.encode()])
    for name, uploads in request.FILES.lists():
        for upload in uploads:
            label = json.dumps([upload.name, upload.content_type]).encode()
            fields.add(name.encode(), chain([label], upload.chunks()))
            upload.seek(0)
