"""A live conversation: its history in memory, and what one turn does."""

import threading
import time
from dataclasses import dataclass, field
from http import HTTPStatus

import morphreg
from sqlalchemy import func, select
from sqlalchemy.exc import OperationalError

from agents.db import Record, Turn, transaction
from agents.model import Model
from agents.web import Json, RequestError

RING = "agent-records"
LAST_RECORD = "that record"


@dataclass
class Conversation:
    """Exists in the one process that hosts its `instance`."""

    id: str
    instance: morphreg.Instance
    messages: list[str] = field(default_factory=list)
    last_used: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def load(self) -> None:
        """Read the history that earlier hosts wrote."""
        history = select(Turn.message).filter_by(conversation=self.id)
        with transaction() as session:
            self.messages = list(session.scalars(history.order_by(Turn.number)))

    def take_turn(self, model: Model, agent: str, message: str, reference: str | None) -> Json:
        """Answer a message, which may refer to a record."""
        with self.lock:
            self.last_used = time.monotonic()
            record = self.find_record(reference) if reference else None
            messages = [*self.messages, message]
            reply = model.complete(messages, record.name if record else None)
            turn = Turn(conversation=self.id, number=len(messages), message=message, reply=reply)
            try:
                self.save(agent, turn, record)
            except OperationalError:
                # It may have committed. The next host reads what did.
                self.instance.unfile()
                raise
            self.messages = messages
            return {"turn": turn.number, "reply": reply}

    def find_record(self, reference: str) -> Record:
        """Try what this conversation touched lately, then search the table."""
        with transaction() as session:
            if reference.casefold() == LAST_RECORD:
                last = func.morphreg.ring_snapshot(RING, self.id, 1).table_valued("id")
                ids = [int(row.id) for row in session.execute(select(last))]
            else:
                ids = [int(m.id) for m in morphreg.resolve(session, RING, self.id, reference)]
            wanted = (
                Record.id.in_(ids) if ids else Record.name.icontains(reference, autoescape=True)
            )
            found = session.scalars(select(Record).where(wanted).order_by(Record.name)).all()
        if not found:
            raise RequestError(HTTPStatus.NOT_FOUND, f"no match for {reference!r}")
        if len(found) > 1:
            names = " or ".join(record.name for record in found)
            raise RequestError(HTTPStatus.CONFLICT, f"did you mean {names}?")
        return found[0]

    def save(self, agent: str, turn: Turn, record: Record | None) -> None:
        """Commit the turn, its audit record and its touch of the ring together."""
        audit = {
            "turn": turn.number,
            "message": turn.message,
            "reply": turn.reply,
            "record": record.id if record else None,
        }
        with transaction() as session:
            # Raises LeaseLost if this process stalled and lost the conversation.
            self.instance.guard(session)
            session.add(turn)
            if record:
                morphreg.admit(session, RING, self.id, record.id, record.name)
            morphreg.append(session, "event", agent, audit, thread_id=self.id)
