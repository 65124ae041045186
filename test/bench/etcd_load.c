/*
 * etcd_load.c
 *	  Usage: etcd_load PORT CLIENTS SECONDS shared|own
 *
 * What pgbench does for a pool: each client, with a thread and a connection of its own,
 * takes a slot under a lease and gives it back.  Prints rounds a second.
 *
 * With "own", each round has its own lease, as a ticket does: grant, claim, revoke.
 * With "shared", a client's rounds share one, which saves a write: claim, delete.
 * Either way a client knows of a free slot, and need not look for one.
 *
 * It speaks gRPC, since etcd's JSON gateway would slow etcd down.  The messages are
 * those of etcd's rpc.proto, and few enough to encode here.
 */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <nghttp2/nghttp2.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_CLIENTS 256
#define LEASE_SECONDS 3600

/* A gRPC message follows a flag and its length.  All of ours are under 128 bytes. */
#define PREFIX_BYTES 5

typedef struct Message
{
	uint8_t bytes[127];
	size_t len;
} Message;

typedef struct Client
{
	int socket;
	nghttp2_session *session;
	const Message *request;
	Message reply; /* with its prefix */
	bool succeeded;
	bool finished;
} Client;

static int port;
static bool own_leases;
static atomic_bool stop;
static atomic_long rounds;
static atomic_long last_lease;

static void
require(bool condition, const char *what)
{
	if (condition)
		return;
	fprintf(stderr, "etcd_load: %s failed\n", what);
	exit(1);
}

static void
append(Message *message, const void *bytes, size_t len)
{
	require(message->len + len <= sizeof(message->bytes), "fitting a message");
	memcpy(message->bytes + message->len, bytes, len);
	message->len += len;
}

static void
add_number(Message *message, int field, uint64_t value)
{
	append(message, &(uint8_t){field << 3}, 1);
	for (; value >= 0x80; value >>= 7)
		append(message, &(uint8_t){value | 0x80}, 1);
	append(message, &(uint8_t){value}, 1);
}

static void
add_bytes(Message *message, int field, const void *bytes, size_t len)
{
	append(message, (uint8_t[]){field << 3 | 2, len}, 2);
	append(message, bytes, len);
}

static ssize_t
write_request(nghttp2_session *session, int32_t stream, uint8_t *buffer, size_t room,
			  uint32_t *flags, nghttp2_data_source *source, void *arg)
{
	const Message *request = ((Client *) arg)->request;

	require(room >= PREFIX_BYTES + request->len, "sending in one frame");
	memcpy(buffer, (uint8_t[PREFIX_BYTES]){[4] = request->len}, PREFIX_BYTES);
	memcpy(buffer + PREFIX_BYTES, request->bytes, request->len);
	*flags |= NGHTTP2_DATA_FLAG_EOF;
	return PREFIX_BYTES + request->len;
}

static int
on_data(nghttp2_session *session, uint8_t flags, int32_t stream, const uint8_t *data,
		size_t len, void *client)
{
	append(&((Client *) client)->reply, data, len);
	return 0;
}

static int
on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name,
		  size_t name_len, const uint8_t *value, size_t value_len, uint8_t flags,
		  void *client)
{
	if (strcmp((const char *) name, "grpc-status") == 0)
		((Client *) client)->succeeded = strcmp((const char *) value, "0") == 0;
	return 0;
}

static int
on_close(nghttp2_session *session, int32_t stream, uint32_t error, void *client)
{
	((Client *) client)->finished = true;
	return 0;
}

static void
connect_client(Client *client)
{
	struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
	nghttp2_session_callbacks *callbacks;

	client->socket = socket(AF_INET, SOCK_STREAM, 0);
	require(connect(client->socket, (void *) &address, sizeof(address)) == 0,
			"connect");
	setsockopt(client->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
	nghttp2_session_callbacks_new(&callbacks);
	nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
	nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
	nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_close);
	nghttp2_session_client_new(&client->session, callbacks, client);
	nghttp2_session_callbacks_del(callbacks);
	nghttp2_submit_settings(client->session, NGHTTP2_FLAG_NONE, NULL, 0);
}

/* Sends all the frames that are ready in one packet. */
static void
flush(Client *client)
{
	const uint8_t *frame;
	uint8_t packet[1024];
	ssize_t total = 0;
	ssize_t len;

	while ((len = nghttp2_session_mem_send(client->session, &frame)) != 0)
	{
		require(len > 0 && total + len <= (ssize_t) sizeof(packet), "framing");
		memcpy(packet + total, frame, len);
		total += len;
	}
	require(total == 0 || write(client->socket, packet, total) == total, "write");
}

static nghttp2_nv
header(const char *name, const char *value)
{
	return (nghttp2_nv){(uint8_t *) name, (uint8_t *) value, strlen(name),
						strlen(value)};
}

static void
call(Client *client, const char *method, const Message *request)
{
	nghttp2_nv headers[] = {header(":method", "POST"),
							header(":scheme", "http"),
							header(":path", method),
							header(":authority", "127.0.0.1"),
							header("content-type", "application/grpc"),
							header("te", "trailers")};

	*client = (Client){client->socket, client->session, request};
	nghttp2_submit_request(
		client->session, NULL, headers, sizeof(headers) / sizeof(headers[0]),
		&(nghttp2_data_provider){.read_callback = write_request}, NULL);
	while (!client->finished)
	{
		uint8_t packet[4096];
		ssize_t len;

		flush(client);
		len = read(client->socket, packet, sizeof(packet));
		require(len > 0 &&
					nghttp2_session_mem_recv(client->session, packet, len) == len,
				"read");
	}
	require(client->succeeded, method);
}

/* Is the reply's second field 1?  For Txn that is "succeeded"; else "deleted". */
static bool
reply_says_one(const Client *client)
{
	const uint8_t *reply = client->reply.bytes + PREFIX_BYTES;
	size_t at = 2 + reply[1]; /* past the header */

	return PREFIX_BYTES + at + 2 <= client->reply.len && reply[at] == 2 << 3 &&
		   reply[at + 1] == 1;
}

static long
grant_lease(Client *client)
{
	long lease = ++last_lease;
	Message grant = {0};

	add_number(&grant, 1, LEASE_SECONDS);
	add_number(&grant, 2, lease);
	call(client, "/etcdserverpb.Lease/LeaseGrant", &grant);
	return lease;
}

static void
revoke_lease(Client *client, long lease)
{
	Message revoke = {0};

	add_number(&revoke, 1, lease);
	call(client, "/etcdserverpb.Lease/LeaseRevoke", &revoke);
}

/* Puts the key, if there is none. */
static void
claim_slot(Client *client, const char *key, long lease)
{
	Message absent = {0}, put = {0}, operation = {0}, txn = {0};

	add_number(&absent, 2, 1); /* compare its create_revision */
	add_bytes(&absent, 3, key, strlen(key));
	add_number(&absent, 5, 0);
	add_bytes(&put, 1, key, strlen(key));
	add_number(&put, 3, lease);
	add_bytes(&operation, 2, put.bytes, put.len);
	add_bytes(&txn, 1, absent.bytes, absent.len);
	add_bytes(&txn, 2, operation.bytes, operation.len);
	call(client, "/etcdserverpb.KV/Txn", &txn);
	require(reply_says_one(client), "claiming a free slot");
}

static void
delete_slot(Client *client, const char *key)
{
	Message range = {0};

	add_bytes(&range, 1, key, strlen(key));
	call(client, "/etcdserverpb.KV/DeleteRange", &range);
	require(reply_says_one(client), "giving a slot back");
}

static void *
run_client(void *number)
{
	Client client;
	char key[32];
	long lease;

	snprintf(key, sizeof(key), "pools/p/%ld", (long) number);
	connect_client(&client);
	for (lease = grant_lease(&client); !stop; rounds++)
	{
		claim_slot(&client, key, lease);
		if (own_leases)
		{
			revoke_lease(&client, lease);
			lease = grant_lease(&client);
		}
		else
			delete_slot(&client, key);
	}
	revoke_lease(&client, lease);
	return NULL;
}

static double
seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

int
main(int argc, char **argv)
{
	pthread_t threads[MAX_CLIENTS];
	long nclients = argc == 5 ? atol(argv[2]) : 0;
	double started = seconds_now();

	if (nclients < 1 || nclients > MAX_CLIENTS)
	{
		fprintf(stderr, "usage: etcd_load PORT CLIENTS SECONDS shared|own\n");
		return 2;
	}
	port = atoi(argv[1]);
	own_leases = strcmp(argv[4], "own") == 0;
	for (long i = 0; i < nclients; i++)
		require(pthread_create(&threads[i], NULL, run_client, (void *) i) == 0,
				"starting a thread");
	sleep(atoi(argv[3]));
	printf("%.1f\n", rounds / (seconds_now() - started));
	stop = true;
	for (long i = 0; i < nclients; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
