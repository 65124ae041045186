"""Who is calling. The view and the middleware both ask here."""

from django.http import HttpRequest

# A real shop keeps hashes of these in a table. A customer may have several.
API_KEYS = {"ann-1": "ann", "ann-2": "ann", "bob-1": "bob"}


def customer(request: HttpRequest) -> str | None:
    """The customer whose API key the request has, if it is a valid one."""
    return API_KEYS.get(request.headers.get("X-API-Key", ""))
