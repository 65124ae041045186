"""A model of each primitive, written from the documented rules and sharing nothing with the C."""

from models.chain import Chains
from models.directory import Directory
from models.envelopes import Envelopes
from models.ring import Rings
from models.scheduling import Scheduling

MODELS = {
    "directory": Directory,
    "ring": Rings,
    "chain": Chains,
    "idempotency": Envelopes,
    "pool": Scheduling,
}
