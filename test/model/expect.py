"""What a model may predict, and how a prediction is compared with the server's answer."""

import json
from dataclasses import dataclass, field


class Mismatch(Exception):
    """The server did not do what the model predicted."""


@dataclass(frozen=True)
class Error:
    """A statement that failed."""

    sqlstate: str
    message: str = field(default="", compare=False, repr=False)


class Json(str):
    """The text of a jsonb result. Text keeps null, 0, false and SQL NULL apart."""


class Pattern:
    """A prediction that more than one value can meet."""

    def accepts(self, actual):
        raise NotImplementedError


class Where(Pattern):
    """Any value that passes a test."""

    def __init__(self, description, test):
        self.description = description
        self.accepts = test

    def __repr__(self):
        return f"<{self.description}>"


class Rows(Where):
    """Any list of rows that passes a test."""


ANYTHING = Where("anything", lambda _: True)
SOMETHING = Where("not null", lambda value: value is not None)


class Chosen(Pattern):
    """A value that the server picks, such as a ticket: learned at first sight, then fixed."""

    def __init__(self, description, plausible):
        self.description = description
        self.plausible = plausible
        self.value = None

    def accepts(self, actual):
        if self.value is None and actual is not None and self.plausible(actual):
            self.value = actual
        return actual is not None and actual == self.value

    def __repr__(self):
        return f"<{self.description}>" if self.value is None else repr(self.value)


class Unordered(Pattern):
    """These rows, in any order."""

    def __init__(self, rows):
        self.rows = list(rows)

    def accepts(self, actual):
        return (
            isinstance(actual, list)
            and len(actual) == len(self.rows)
            and all(any(matches(row, found) for found in actual) for row in self.rows)
        )

    def __repr__(self):
        return f"<in any order: {self.rows}>"


class Exactly(Pattern):
    """A JSON object with these keys and no others."""

    def __init__(self, fields):
        self.fields = fields

    def accepts(self, actual):
        found = json.loads(actual) if isinstance(actual, Json) else None
        return (
            isinstance(found, dict)
            and found.keys() == self.fields.keys()
            and matches(self.fields, found)
        )

    def __repr__(self):
        return repr(self.fields)


def matches(expected, actual):
    """A dict predicts only the columns that it names."""
    if isinstance(expected, Pattern):
        return expected.accepts(actual)
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            name in actual and matches(value, actual[name]) for name, value in expected.items()
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(expected) == len(actual)
            and all(map(matches, expected, actual))
        )
    return expected == actual and isinstance(expected, bool) == isinstance(actual, bool)
