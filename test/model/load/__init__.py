"""A mixed load on every primitive, under faults."""
