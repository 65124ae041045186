"""What each contender runs, over a socket, for each workload."""

import re
from dataclasses import dataclass, field, replace

CONTENT = "x" * 75
HASH = "\\x" + "ab" * 32
REPLY = """'{"order": 42}'"""
ARGS = """'{"item": "lamp"}'"""

ASYNC = "recipe, async"


@dataclass
class Workload:
    """Its SQL is in pgbench's language, a statement to a line. Redis's steps are load.c's."""

    name: str
    variables: str  # \\set lines, two at most
    calls: str  # with {schema} for morphreg or ceiling
    recipes: dict[str, str] = field(default_factory=dict)
    target: float = 0  # over the best recipe
    ceiling: str = ""  # if it is not the same calls
    scripts: tuple[str, ...] = ()  # Lua, one for each round trip
    commands: dict[str, tuple[str, ...]] = field(default_factory=dict)
    setup: str = ""
    outcome: str = ""  # the first value of the last reply, in PostgreSQL

    def beside(self, receipts: int) -> "Workload":
        return replace(self, variables=self.variables.replace("{receipts}", str(receipts)))

    def body(self, contender: str) -> str:
        if contender == "ceiling" and self.ceiling:
            return self.ceiling
        if contender in ("morphreg", "ceiling"):
            return self.calls.replace("{schema}", contender)
        return self.recipes["recipe" if contender == ASYNC else contender]

    def script(self, contender: str) -> str:
        return f"{self.variables}\n{self.body(contender)}\n"

    def ranges(self) -> dict[str, tuple[int, int]]:
        found = re.findall(r"^\\set (\w+) random\((\d+), (\d+)\)", self.variables, re.MULTILINE)
        return {name: (int(low), int(high)) for name, low, high in found}

    def steps(self, contender: str) -> list[str]:
        """The statements as load.c takes them. Any other variable is from the last \\gset."""
        numbers = {name: n for n, name in enumerate(self.ranges())} | {"client_id": 3}
        body = re.sub(
            r"(?<=[ (]):(\w+)", lambda m: f"${numbers.get(m[1], 2)}", self.body(contender)
        )
        return [line.removesuffix("\\gset") for line in body.splitlines()]


NEW_KEY = "\\set k random(1, 4000000000000000000)"
RESERVE_ROW = "INSERT INTO recipe.keys (key) VALUES (:k) ON CONFLICT DO NOTHING;"
ANSWER_ROW = f"UPDATE recipe.keys SET done = true, reply = {REPLY} WHERE key = :k;"
COMPLETE = f"SELECT {{schema}}.idem_complete(:ticket, {REPLY});"
WORK = "INSERT INTO work VALUES (1);"

RUN = f"SELECT * FROM {{schema}}.idem_run(:k, 'place_order', {ARGS});"

# Of two racing calls, this fails the second with 23505, which rolls its work back.
RUN_IN_ONE_STATEMENT = f"""
    WITH old AS (SELECT fingerprint, reply FROM recipe.keys WHERE key = :k),
    new AS (INSERT INTO recipe.keys (key, done, fingerprint, reply)
            SELECT :k, true, jsonb_hash_extended({ARGS}, 0), place_order({ARGS})
            WHERE NOT EXISTS (TABLE old) RETURNING reply)
    SELECT CASE WHEN fingerprint = jsonb_hash_extended({ARGS}, 0)
                THEN 'replay' ELSE 'mismatch' END, reply FROM old
    UNION ALL SELECT 'new', reply FROM new;"""
RUN_RECIPES = {
    "one statement": " ".join(RUN_IN_ONE_STATEMENT.split()),
    "a function that locks": f"SELECT * FROM recipe.run_locking(:k, {ARGS});",
    "a function that reserves": f"SELECT * FROM recipe.run_reserving(:k, {ARGS});",
}

# Keys that have just been answered, and so are in memory.
RECENT = (10**12, 10**12 + 999)
ANSWER_RECENT = f"""SELECT count(*) FROM generate_series{RECENT} AS i,
                    morphreg.idem_run(i::text, 'place_order', {ARGS}),
                    recipe.run_reserving(i::text, {ARGS})"""

# Its arguments are how many old keys to make, and how many slots.
REDIS_SETUP = f"""
for i = 1, ARGV[1] do redis.call('SET', 'key:' .. i, {REPLY}, 'EX', 86400) end
for i = {RECENT[0]}, {RECENT[1]} do redis.call('SET', 'key:' .. i, {REPLY}, 'EX', 86400) end
for i = 1, ARGV[2] do redis.call('RPUSH', 'slots', i) end
for actor = 1, 1000 do for id = 1, 64 do
  redis.call('ZADD', 'ring:n:' .. actor, id, id)
  redis.call('HSET', 'names:n:' .. actor, id, 'Acme Corporation')
  redis.call('ZADD', 'r:' .. actor, id, 'Acme_Corporation:' .. id)
end end"""

# Short runs would end before the rings were full, and an admit to a full ring costs more.
FILL_RINGS = """
    INSERT INTO recipe.ring SELECT 'n', actor, id, 'Acme Corporation', clock_timestamp()
    FROM generate_series(1, 1000) AS actor, generate_series(1, 64) AS id;
    SELECT count(morphreg.ring_admit(namespace, actor, id, name)) FROM recipe.ring;
    ANALYZE recipe.ring"""

REDIS_RING_ADMIT = """
local ring, names, now = 'ring:n:' .. ARGV[1], 'names:n:' .. ARGV[1], redis.call('TIME')
redis.call('ZADD', ring, now[1] * 1000000 + now[2], ARGV[2])
redis.call('HSET', names, ARGV[2], 'Acme Corporation')
local oldest = redis.call('ZRANGE', ring, 0, -65)
if #oldest > 0 then
  redis.call('ZREM', ring, unpack(oldest))
  redis.call('HDEL', names, unpack(oldest))
end
redis.call('EXPIRE', ring, 1800)
redis.call('EXPIRE', names, 1800)
return 'true'"""

REDIS_ACQUIRE = """
local instance, ticket = 'instance:t:' .. ARGV[1], 't' .. redis.call('INCR', 'ids')
if redis.call('HINCRBY', instance, 'attachments', 1) == 1 then
  redis.call('HSET', instance, 'id', ticket, 'hydration', 'pending')
end
redis.call('SET', ticket, instance)
return ticket"""

REDIS_RELEASE = """
local instance = redis.call('GETDEL', ARGV[2])
if not instance then return 'unknown' end
if redis.call('HINCRBY', instance, 'attachments', -1) > 0 then return 'retained' end
redis.call('DEL', instance)
return 'destroyed'"""

REDIS_OPEN = """
local slot = redis.call('ZPOPMIN', 'idle:p')[1]
if not slot and redis.call('GET', 'slots:p') == '64' then return 'exhausted' end
local ticket = 't' .. redis.call('INCR', 'ids')
redis.call('SET', ticket, slot or redis.call('INCR', 'slots:p'))
return ticket"""

REDIS_CLOSE = """
local slot = redis.call('GETDEL', ARGV[2])
if not slot then return 'false' end
redis.call('ZADD', 'idle:p', slot, slot)
return 'true'"""

REDIS_BEGIN = """
local ticket = 't' .. ARGV[1]
return redis.call('SET', 'key:' .. ARGV[1], ticket, 'NX', 'GET', 'EX', 900) or ticket"""

REDIS_COMPLETE = """
if redis.call('GET', 'key:' .. ARGV[1]) ~= ARGV[2] then return 'false' end
redis.call('SET', 'key:' .. ARGV[1], '{"order": 42}', 'EX', 2)
return 'true'"""

# The same bucket and the same four answers, in floating point and with no change of limits.
REDIS_TAKE = """
local key, interval, burst, cost, max_delay = 'rate:' .. ARGV[1], 3600 / 100000, 100000, 1, 0
local time = redis.call('TIME')
local now = time[1] + time[2] / 1000000
local reset_after = math.max((redis.call('GET', key) or now) - now, 0)
local delay = math.max(reset_after + (cost - burst) * interval, 0)
local allowed = delay <= max_delay
if allowed then
  reset_after = reset_after + cost * interval
  redis.call('SET', key, now + reset_after, 'PX', math.ceil(reset_after * 1000))
end
local remaining = math.max(math.floor(burst - reset_after / interval), 0)
return string.format('%s %f %d %f', tostring(allowed), delay, remaining, reset_after)"""

# Redis's own commands promise less than the scripts do: no ticket is checked, a ring cannot
# rename an id, and the rate limit is a fixed window. People use them so all the same.
RING_ADMIT = Workload(
    "ring admit",
    "\\set actor random(1, 1000)\n\\set id random(1, 500)",
    "SELECT {schema}.ring_admit('n', :actor, :id, 'Acme Corporation');",
    {"recipe": "SELECT recipe.ring_admit('n', :actor, :id, 'Acme Corporation');"},
    target=8,
    scripts=(REDIS_RING_ADMIT,),
    commands={
        "`ZADD`, `ZREMRANGEBYRANK` and `EXPIRE`, pipelined": (
            "ZADD r:$0 $4 Acme_Corporation:$1 ; ZREMRANGEBYRANK r:$0 0 -65 ; EXPIRE r:$0 1800",
        )
    },
)
WORKLOADS = [
    RING_ADMIT,
    Workload(
        "directory acquire and release",
        "\\set k random(1, 1000)",
        "SELECT ticket FROM {schema}.instance_acquire('t', :k) \\gset\n"
        "SELECT {schema}.instance_release(:ticket);",
        {
            "recipe": "INSERT INTO recipe.instances AS i (type, key, attachments)"
            " VALUES ('t', :k, 1)"
            " ON CONFLICT (type, key) DO UPDATE SET attachments = i.attachments + 1"
            " RETURNING id \\gset\n"
            "SELECT recipe.instance_release('t', :k);"
        },
        target=6.5,
        scripts=(REDIS_ACQUIRE, REDIS_RELEASE),
        commands={
            "`SADD`, `SREM`": ("SADD holders:$0 $3", "SREM holders:$0 $3"),
            "`INCR`, `DECR`": ("INCR count:$0", "DECR count:$0"),
        },
    ),
    Workload(
        "pool open and close",
        "",
        "SELECT ticket FROM {schema}.pool_open('p') \\gset\nSELECT {schema}.pool_close(:ticket);",
        {
            "recipe": "UPDATE recipe.slots SET holder = :client_id WHERE (pool, slot) ="
            " (SELECT pool, slot FROM recipe.slots WHERE pool = 'p' AND holder IS NULL"
            " LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING slot \\gset\n"
            "UPDATE recipe.slots SET holder = NULL WHERE pool = 'p' AND slot = :slot;"
        },
        target=6,
        scripts=(REDIS_OPEN, REDIS_CLOSE),
        commands={"`LPOP`, `RPUSH`": ("LPOP slots", "RPUSH slots $2")},
    ),
    Workload(
        "rate take",
        "\\set k random(1, 1000)",
        "SELECT * FROM {schema}.rate_take(:k, 100000, '1 hour');",
        scripts=(REDIS_TAKE,),
        commands={"`INCR` and `EXPIRE`, pipelined": ("INCR window:$0 ; EXPIRE window:$0 3600 NX",)},
        outcome="t",
    ),
    Workload(
        "non-durable key, begin and complete",
        NEW_KEY,
        "SELECT ticket FROM {schema}.idem_begin(:k, ttl => '2s', durable => false) \\gset\n"
        + COMPLETE,
        {"recipe": f"{RESERVE_ROW}\n{ANSWER_ROW}"},
        target=5.5,
        scripts=(REDIS_BEGIN, REDIS_COMPLETE),
        commands={
            "`SET NX`, `SET XX`": ("SET key:$0 $4 NX EX 900", 'SET key:$0 {"order":42} XX EX 2')
        },
    ),
    Workload(
        "replay from memory",
        f"\\set k random{RECENT}",
        RUN,
        RUN_RECIPES,
        scripts=(REDIS_BEGIN,),
        commands={"`SET NX GET`": ("SET key:$0 $4 NX GET EX 900",)},
        setup=ANSWER_RECENT,
        outcome="replay",
    ),
    Workload(
        "replay from a receipt",
        "\\set k random(1, {receipts})",
        RUN,
        RUN_RECIPES,
        outcome="replay",
    ),
    Workload(
        "`idem_run` of a new key",
        NEW_KEY,
        RUN,
        RUN_RECIPES,
        target=1.2,
        ceiling=f"SELECT 'new', place_order({ARGS}) WHERE :k <> '';",
        outcome="new",
    ),
    Workload(
        "durable key around one insert",
        NEW_KEY,
        f"BEGIN;\nSELECT ticket FROM {{schema}}.idem_begin(:k) \\gset\n{WORK}\n{COMPLETE}\nCOMMIT;",
        {"recipe": f"BEGIN;\n{RESERVE_ROW}\n{WORK}\n{ANSWER_ROW}\nCOMMIT;"},
        target=1.05,
    ),
    Workload(
        "chain append",
        "\\set agent random(1, 1000)\n" + NEW_KEY,
        f"SELECT seq FROM morphreg.chain_append('event', :agent, '{CONTENT}');",
        {"recipe": f"SELECT recipe.chain_append(:agent, '{CONTENT}');"},
        target=1.15,
        ceiling="INSERT INTO ceiling.chain_records VALUES"
        f" ('event', :agent, '-', :k, NULL, '{CONTENT}', now(), '{HASH}', '{HASH}');",
    ),
]

# These touch no disk, so what counts for them is the distance from the ceiling and from Redis.
MEMORY_WORKLOADS = [workload for workload in WORKLOADS if workload.scripts]
