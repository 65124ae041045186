/*
 * sql.c
 *	  The chain functions as SQL sees them.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "chain/chain.h"
#include "core/pg/args.h"
#include "core/pg/rows.h"

#define HASH_DIGITS ((size_t) 2 * CHAIN_HASH_BYTES)

PG_FUNCTION_INFO_V1(morphreg_advisory_key);
PG_FUNCTION_INFO_V1(morphreg_thread_key);
PG_FUNCTION_INFO_V1(morphreg_chain_name);
PG_FUNCTION_INFO_V1(morphreg_chain_lock);
PG_FUNCTION_INFO_V1(morphreg_chain_try_lock);
PG_FUNCTION_INFO_V1(morphreg_chain_append);
PG_FUNCTION_INFO_V1(morphreg_chain_head);
PG_FUNCTION_INFO_V1(morphreg_chain_verify);
PG_FUNCTION_INFO_V1(morphreg_chain_refuse_change);

static const char *const fault_names[] = {
	[FAULT_NONE] = NULL,
	[FAULT_MISSING] = "missing",
	[FAULT_LINK] = "link_mismatch",
	[FAULT_HASH] = "hash_mismatch",
	[FAULT_CHECKPOINT] = "checkpoint_mismatch",
};

static ChainKind
arg_kind(FunctionCallInfo fcinfo)
{
	return arg_keyword(fcinfo, 0, "chain", chain_kind_names, CHAIN_KINDS);
}

/* "chain" and "agent_id" always come first. */
static Chain
arg_chain(FunctionCallInfo fcinfo, int thread_position)
{
	Chain chain;

	chain.kind = arg_kind(fcinfo);
	chain.agent = arg_name(fcinfo, 1, "agent_id");
	chain.thread = arg_optional_name(fcinfo, thread_position, "thread_id");
	return chain;
}

/* A mistyped checkpoint is an error, lest it be taken for tampering. */
static Head
arg_checkpoint(FunctionCallInfo fcinfo, int n)
{
	const char *hint = "Pass the seq and the hash that morphreg.chain_head() returned.";
	Bytes digits = arg_bytes(fcinfo, n + 1);
	char *hash;

	if (PG_ARGISNULL(n) && digits.data == NULL)
		return chain_origin;
	if (PG_ARGISNULL(n))
		reject_argument("checkpoint_hash", "needs \"checkpoint_seq\"", hint);
	if (digits.data == NULL)
		reject_argument("checkpoint_seq", "needs \"checkpoint_hash\"", hint);
	if (PG_GETARG_INT64(n) < 1)
		reject_argument("checkpoint_seq", "must be positive", hint);
	if (digits.len != HASH_DIGITS ||
		strspn(bytes_to_cstring(digits), "0123456789abcdefABCDEF") != HASH_DIGITS)
		reject_argument("checkpoint_hash", "must be 64 hexadecimal digits", hint);

	hash = palloc(CHAIN_HASH_BYTES);
	hex_decode(digits.data, digits.len, hash);
	return (Head){PG_GETARG_INT64(n), bytes_of(hash, CHAIN_HASH_BYTES)};
}

static void
row_add_hex(Row *row, Bytes hash)
{
	char *digits = palloc((size_t) 2 * hash.len);

	row_add_bytes(row, hash.data
						   ? bytes_of(digits, hex_encode(hash.data, hash.len, digits))
						   : NO_BYTES);
}

Datum
morphreg_advisory_key(PG_FUNCTION_ARGS)
{
	Chain chain = arg_chain(fcinfo, 2);

	PG_RETURN_INT64(chain_advisory_key(chain_digest(&chain)));
}

Datum
morphreg_thread_key(PG_FUNCTION_ARGS)
{
	Chain chain = {.kind = arg_kind(fcinfo)};

	chain.thread = arg_optional_name(fcinfo, 1, "thread_id");
	return return_bytes(fcinfo, chain_thread_key(&chain));
}

Datum
morphreg_chain_name(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(cstring_to_text(chain_kind_names[arg_kind(fcinfo)]));
}

Datum
morphreg_chain_lock(PG_FUNCTION_ARGS)
{
	Chain chain = arg_chain(fcinfo, 2);

	PG_RETURN_INT64(chain_advisory_key(chain_lock_for_caller(&chain, true)->digest));
}

Datum
morphreg_chain_try_lock(PG_FUNCTION_ARGS)
{
	Chain chain = arg_chain(fcinfo, 2);

	PG_RETURN_BOOL(chain_lock_for_caller(&chain, false) != NULL);
}

static bool
chain_append_row(FunctionCallInfo fcinfo, Row *row)
{
	Chain chain = arg_chain(fcinfo, 3);
	Record record;

	arg_require(fcinfo, 2, "content");
	record = chain_append(&chain, arg_bytes(fcinfo, 2));

	row_add_int(row, record.seq);
	row_add_hex(row, record.hash);
	row_add_hex(row, record.prev_hash);
	row_add_int(row, record.created_at);
	return true;
}

Datum
morphreg_chain_append(PG_FUNCTION_ARGS)
{
	return return_one_row(fcinfo, chain_append_row);
}

static bool
chain_head_row(FunctionCallInfo fcinfo, Row *row)
{
	Chain chain = arg_chain(fcinfo, 2);
	Head head = chain_head(&chain);

	if (head.seq == 0)
		return false;
	row_add_int(row, head.seq);
	row_add_hex(row, head.hash);
	return true;
}

Datum
morphreg_chain_head(PG_FUNCTION_ARGS)
{
	return return_one_row(fcinfo, chain_head_row);
}

static bool
chain_verify_row(FunctionCallInfo fcinfo, Row *row)
{
	Chain chain = arg_chain(fcinfo, 2);
	Verdict verdict = chain_verify(&chain, arg_checkpoint(fcinfo, 3));

	row_add_bool(row, verdict.fault == FAULT_NONE);
	row_add_int(row, verdict.total);
	row_add_int(row, verdict.verified);
	row_add_optional_int(row, verdict.broken_seq, verdict.fault != FAULT_NONE);
	row_add_cstring(row, fault_names[verdict.fault]);
	return true;
}

Datum
morphreg_chain_verify(PG_FUNCTION_ARGS)
{
	return return_one_row(fcinfo, chain_verify_row);
}

/* The trigger on chain_records. */
Datum
morphreg_chain_refuse_change(PG_FUNCTION_ARGS)
{
	ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
					errmsg("chain records cannot be changed or removed"),
					errhint("Append a correction with morphreg.chain_append().")));
}
