/*
 * redis_load.c
 *	  Usage: redis_load SOCKET CLIENTS SECONDS RANGE1 RANGE2 SCRIPT [SCRIPT]
 *
 * What pgbench does for PostgreSQL: each client, in a thread of its own, draws two
 * numbers and calls the first script with them.  A second script gets the first number
 * and the first script's reply, which redis-benchmark cannot do.  Prints rounds a
 *second.
 */
#include <hiredis/hiredis.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_CLIENTS 256

static const char *socket_path;
static long ranges[2];
static const char *scripts[2];
static atomic_bool stop;
static atomic_long rounds;

static redisReply *
checked(redisContext *redis, redisReply *reply)
{
	if (reply != NULL && reply->type == REDIS_REPLY_STRING)
		return reply;
	fprintf(stderr, "redis_load: %s\n",
			reply ? (reply->str ? reply->str : "not a string") : redis->errstr);
	exit(1);
}

static void *
run_client(void *seed)
{
	redisContext *redis = redisConnectUnix(socket_path);
	redisReply *sha[2] = {NULL, NULL};
	long done = 0;

	for (int i = 0; i < 2 && scripts[i] != NULL; i++)
		sha[i] = checked(redis, redisCommand(redis, "SCRIPT LOAD %s", scripts[i]));

	for (; !stop; done++)
	{
		long first = nrand48(seed) % ranges[0];
		redisReply *reply =
			checked(redis, redisCommand(redis, "EVALSHA %s 0 %ld %ld", sha[0]->str,
										first, nrand48(seed) % ranges[1]));

		if (sha[1] != NULL)
			freeReplyObject(
				checked(redis, redisCommand(redis, "EVALSHA %s 0 %ld %s", sha[1]->str,
											first, reply->str)));
		freeReplyObject(reply);
	}
	rounds += done;
	return NULL;
}

int
main(int argc, char **argv)
{
	static pthread_t threads[MAX_CLIENTS];
	static unsigned short seeds[MAX_CLIENTS][3];
	long clients = argc > 6 ? strtol(argv[2], NULL, 10) : 0;
	struct timespec duration = {0};

	if (clients < 1 || clients > MAX_CLIENTS)
		return 2;
	socket_path = argv[1];
	duration.tv_sec = strtol(argv[3], NULL, 10);
	for (int i = 0; i < 2; i++)
	{
		ranges[i] = strtol(argv[4 + i], NULL, 10);
		scripts[i] = argv[6 + i];
	}

	for (int i = 0; i < clients; i++)
	{
		seeds[i][1] = time(NULL);
		seeds[i][2] = i;
		pthread_create(&threads[i], NULL, run_client, seeds[i]);
	}
	nanosleep(&duration, NULL);
	stop = true;
	for (int i = 0; i < clients; i++)
		pthread_join(threads[i], NULL);
	printf("%ld\n", rounds / duration.tv_sec);
	return 0;
}
