"""A model of each primitive, written from the documented rules and sharing nothing with the C."""

from models.chain import Chains
from models.directory import Directory
from models.envelopes import Envelopes
from models.rate import Rates
from models.ring import Rings
from models.ring_overflow import OverflowingMemory, OverflowingRings
from models.scheduling import Scheduling
from models.tracking import Tracking

MODELS = {
    "directory": Directory,
    "ring": Rings,
    "ring-overflow": OverflowingRings,
    "ring-memory": OverflowingMemory,
    "chain": Chains,
    "tracking": Tracking,
    "idempotency": Envelopes,
    "pool": Scheduling,
    "rate": Rates,
}
