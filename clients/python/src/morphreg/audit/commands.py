"""What each command does. Those that connect import psycopg, and the others run without it."""

import sys
from pathlib import Path

from . import files, state
from .checkpoint import Checkpoint
from .errors import UnreadableError
from .note import PrivateKey, PublicKey
from .proof import record_json
from .record import Chain


def keygen(name: str, key: Path) -> None:
    try:
        private = PrivateKey.generate(name)
    except ValueError as error:
        raise UnreadableError(error) from None
    files.create(key, private.text() + "\n", mode=0o600)
    _emit(private.public.text() + "\n")


def public_key(key: Path) -> None:
    _emit(files.read_private_key(key).public.text() + "\n")


def witness(
    chain: str,
    agent_id: str,
    thread: str | None,
    key: Path,
    checkpoint: Path,
    first: bool,
    new_only: bool,
    dsn: str,
) -> None:
    from .checks import Audit
    from .server import connect

    try:
        subject = Chain.named(chain, agent_id, thread)
    except ValueError as error:
        raise UnreadableError(error) from None
    private = files.read_private_key(key)

    with state.lock(checkpoint) as locked:
        last = _last_checkpoint(checkpoint, private.public, subject, first)
        signed_at = last and state.recall(checkpoint, last.root)
        with connect(dsn) as server:
            found = Audit(server, subject).extend(last, signed_at, new_only)
            _, position = server.position()

        # An unchanged checkpoint keeps the signatures that others have added to it.
        is_new = last is None or found.size > last.size
        if is_new:
            signed = Checkpoint.sign(private, subject, found.size, found.root)
            files.replace(checkpoint.resolve(), signed.note)
        state.remember(locked, found.root, position)

    remarks = [f"valid from {found.first_read} to {found.size}"]
    if found.pruned:
        remarks.append(f"{found.pruned} pruned")
    if found.redacted:
        remarks.append(f"{found.redacted} redacted")
    _emit(f"{subject}: {', '.join(remarks)}; {'signed' if is_new else 'nothing new to sign'}\n")


def _last_checkpoint(path: Path, key: PublicKey, chain: Chain, first: bool) -> Checkpoint | None:
    """Starting afresh accepts any history, so it never happens by itself."""
    if not path.exists():
        if first:
            return None
        raise UnreadableError(
            f"there is no checkpoint {path}; restore it, or pass --first if there never was one"
        )
    if first:
        raise UnreadableError(f"{path} exists; --first is only for a chain's first checkpoint")
    last = files.read_checkpoint(path, key)
    if last.chain != chain:
        raise UnreadableError(f"the checkpoint {path} is for {last.chain}, not {chain}")
    return last


def prove(seq: int, public_key: Path, checkpoint: Path, output: Path | None, dsn: str) -> None:
    from .checks import Audit
    from .server import connect

    signed = files.read_checkpoint(checkpoint, files.read_public_key(public_key))
    with connect(dsn) as server:
        proof = Audit(server, signed.chain).prove(
            seq, signed, state.recall(checkpoint, signed.root)
        )
    if output:
        files.create(output, proof.text())
    else:
        _emit(proof.text())
    if proof.record.content is None:
        print(f"seq {seq} is redacted: the proof has only its content's digest", file=sys.stderr)


def verify(proof: Path, public_key: Path) -> None:
    key = files.read_public_key(public_key)
    record, _, checkpoint = files.read_proof(proof, key)
    verdict = "valid" if record.content is not None else "valid, without its content"
    _emit(
        f"{checkpoint.chain}: seq {record.seq} of {checkpoint.size}, signed by {key.label}: "
        f"{verdict}\n{record_json(record)}\n"
    )


def _emit(text: str) -> None:
    """UTF-8 and plain line breaks, whatever the locale and the system."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
