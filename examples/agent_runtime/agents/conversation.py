"""A live conversation: its history in memory, and what one turn does."""

import json
import threading
import time
from dataclasses import dataclass, field
from http import HTTPStatus

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agents.db import Record, Turn, call, transaction
from agents.model import Model
from agents.web import Json, RequestError

RING = "agent-records"
LAST_RECORD = "that record"


@dataclass
class Conversation:
    """Exists in the one process whose `ticket` hosts it."""

    id: str
    ticket: str
    messages: list[str] = field(default_factory=list)
    last_used: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def load(self, session: Session) -> None:
        """Read the history that earlier hosts wrote."""
        history = select(Turn.message).filter_by(conversation=self.id)
        self.messages = list(session.scalars(history.order_by(Turn.number)))

    def take_turn(self, model: Model, agent: str, message: str, reference: str | None) -> Json:
        """Answer a message, which may refer to a record."""
        with self.lock:
            self.last_used = time.monotonic()
            record = self.find_record(reference) if reference else None
            messages = [*self.messages, message]
            reply = model.complete(messages, record.name if record else None)
            turn = Turn(conversation=self.id, number=len(messages), message=message, reply=reply)
            self.save(agent, turn, record)
            self.messages = messages
            return {"turn": turn.number, "reply": reply}

    def find_record(self, reference: str) -> Record:
        """Try what this conversation touched lately, then search the table."""
        if reference.casefold() == LAST_RECORD:
            recent = func.morphreg.ring_snapshot(RING, self.id, 1)
        else:
            recent = func.morphreg.ring_resolve(RING, self.id, reference)
        with transaction() as session:
            rows = session.execute(select(recent.table_valued("id")))
            ids = [int(row.id) for row in rows]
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
            # Raises MR001 if this process stalled and lost the conversation.
            call(session, "guard", ticket=self.ticket)
            session.add(turn)
            if record:
                touch = func.morphreg.ring_admit(RING, self.id, record.id, record.name)
                session.execute(select(touch))
            call(
                session,
                "chain_append",
                chain="event",
                agent_id=agent,
                content=json.dumps(audit),
                thread_id=self.id,
            )
