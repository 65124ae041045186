"""What each contender runs, over a socket, for each workload."""

from dataclasses import dataclass

CONTENT = "x" * 75
HASH = "\\x" + "ab" * 32
REPLY = """'{"order": 42}'"""


@dataclass
class Workload:
    name: str
    variables: str  # pgbench's \set lines
    calls: str  # with {schema} for morphreg or ceiling
    recipe: str
    target: float  # over the recipe
    ceiling: str = ""  # if it is not the same calls
    redis: tuple = ()  # two ranges, and a script for each round trip

    def script(self, contender):
        if contender.startswith("recipe"):
            body = self.recipe
        elif contender == "ceiling" and self.ceiling:
            body = self.ceiling
        else:
            body = self.calls.replace("{schema}", contender)
        return f"{self.variables}\n{body}\n"


NEW_KEY = "\\set k random(1, 4000000000000000000)"
RESERVE_ROW = "INSERT INTO recipe.keys (key) VALUES (:k) ON CONFLICT DO NOTHING;"
ANSWER_ROW = f"UPDATE recipe.keys SET done = true, reply = {REPLY} WHERE key = :k;"
COMPLETE = f"SELECT {{schema}}.idem_complete(:ticket, {REPLY});"
WORK = "INSERT INTO work VALUES (1);"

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
local ticket = 't' .. ARGV[2]
return redis.call('SET', 'key:' .. ARGV[1], ticket, 'NX', 'GET', 'EX', 900) or ticket"""

REDIS_COMPLETE = """
if redis.call('GET', 'key:' .. ARGV[1]) ~= ARGV[2] then return 'false' end
redis.call('SET', 'key:' .. ARGV[1], '{"order": 42}', 'EX', 2)
return 'true'"""

WORKLOADS = [
    Workload(
        "ring admit",
        "\\set actor random(1, 1000)\n\\set id random(1, 500)",
        "SELECT {schema}.ring_admit('n', :actor, :id, 'Acme Corporation');",
        "SELECT recipe.ring_admit('n', :actor, :id, 'Acme Corporation');",
        target=8,
        redis=(1000, 500, REDIS_RING_ADMIT),
    ),
    Workload(
        "directory acquire and release",
        "\\set k random(1, 1000)",
        "SELECT ticket FROM {schema}.instance_acquire('t', :k) \\gset\n"
        "SELECT {schema}.instance_release(:ticket);",
        "INSERT INTO recipe.instances AS i (type, key, attachments) VALUES ('t', :k, 1)"
        " ON CONFLICT (type, key) DO UPDATE SET attachments = i.attachments + 1"
        " RETURNING id \\gset\n"
        "SELECT recipe.instance_release('t', :k);",
        target=6.5,
        redis=(1000, 1, REDIS_ACQUIRE, REDIS_RELEASE),
    ),
    Workload(
        "pool open and close",
        "",
        "SELECT ticket FROM {schema}.pool_open('p') \\gset\nSELECT {schema}.pool_close(:ticket);",
        "UPDATE recipe.slots SET holder = :client_id WHERE (pool, slot) ="
        " (SELECT pool, slot FROM recipe.slots WHERE pool = 'p' AND holder IS NULL"
        " LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING slot \\gset\n"
        "UPDATE recipe.slots SET holder = NULL WHERE pool = 'p' AND slot = :slot;",
        target=6,
        redis=(1, 1, REDIS_OPEN, REDIS_CLOSE),
    ),
    Workload(
        "non-durable key, begin and complete",
        NEW_KEY,
        "SELECT ticket FROM {schema}.idem_begin(:k, ttl => '2s', durable => false) \\gset\n"
        + COMPLETE,
        f"{RESERVE_ROW}\n{ANSWER_ROW}",
        target=5.5,
        redis=(2**31, 2**31, REDIS_BEGIN, REDIS_COMPLETE),
    ),
    Workload(
        "durable key around one insert",
        NEW_KEY,
        f"BEGIN;\nSELECT ticket FROM {{schema}}.idem_begin(:k) \\gset\n{WORK}\n{COMPLETE}\nCOMMIT;",
        f"BEGIN;\n{RESERVE_ROW}\n{WORK}\n{ANSWER_ROW}\nCOMMIT;",
        target=1.05,
    ),
    Workload(
        "chain append",
        "\\set agent random(1, 1000)\n" + NEW_KEY,
        f"SELECT seq FROM morphreg.chain_append('event', :agent, '{CONTENT}');",
        f"SELECT recipe.chain_append(:agent, '{CONTENT}');",
        target=1.15,
        ceiling="INSERT INTO ceiling.chain_records VALUES"
        f" ('event', :agent, '-', :k, NULL, '{CONTENT}', now(), '{HASH}', '{HASH}');",
    ),
]

# These touch no disk, so what counts for them is the distance from the ceiling.
MEMORY_WORKLOADS = [workload for workload in WORKLOADS if workload.redis]
