"""The two ways in which a check can fail."""


class BrokenError(Exception):
    """The chain is not what it was, or not what its hashes say."""

    def __init__(self, chain: object, seq: int, reason: str, detail: str = "") -> None:
        super().__init__(f"{chain}: broken at seq {seq}: {reason}" + (detail and f" ({detail})"))


class UnreadableError(Exception):
    """Nothing was learnt about the chain, for better or for worse."""
