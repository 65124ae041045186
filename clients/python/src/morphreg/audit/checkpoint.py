"""Checkpoints (c2sp.org/tlog-checkpoint): a chain's name, size and root, signed."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from .note import PrivateKey, PublicKey, from_base64, to_base64
from .record import Chain, to_bytes, to_text
from .tree import HASH_BYTES


def _origin(key: PublicKey, chain: Chain) -> str:
    """Always three parts after the key's name, and no slash within them."""
    parts = (chain.name, chain.agent_id, chain.thread_key)
    return "/".join([key.name, *(quote(to_bytes(part), safe=":") for part in parts)])


def _chain_of(key: PublicKey, origin: str) -> Chain:
    parts = [to_text(unquote_to_bytes(part)) for part in origin.rsplit("/", 3)[1:]]
    if len(parts) == 3:
        chain = Chain.named(parts[0], parts[1], None if parts[2] == "-" else parts[2][2:])
        if _origin(key, chain) == origin:
            return chain
    raise ValueError("the checkpoint's first line does not name a morphreg chain")


class Checkpoint(NamedTuple):
    chain: Chain
    size: int
    root: bytes
    note: str  # as it was signed, with any signatures that others have added

    @classmethod
    def sign(cls, key: PrivateKey, chain: Chain, size: int, root: bytes) -> "Checkpoint":
        text = f"{_origin(key.public, chain)}\n{size}\n{to_base64(root)}\n"
        return cls(chain, size, root, key.sign(text))

    @classmethod
    def open(cls, key: PublicKey, note: str) -> "Checkpoint":
        """Raises ValueError unless the note is a checkpoint that the key signed."""
        match = re.fullmatch(r"(.+)\n([1-9][0-9]{0,17})\n(.+)\n(?:.+\n)*", key.open(note))
        if not match or len(root := from_base64(match[3], "the root")) != HASH_BYTES:
            raise ValueError("the signed text is not a checkpoint")
        return cls(_chain_of(key, match[1]), int(match[2]), root, note)
