-- Receipts as pg_dump wrote them, and their tickets. Users have dumps and tickets
-- like these, so every later version must open them: never regenerate this file.
\set flying_ticket 'i41965391eaa98386e5a33a91f6ccc05f21ffecc25a060e133429e8ecfac109'
\set lapsed_ticket 'ia8a7d4d8974aab9a78c62e688480aea52c38bce0caefb1019b778e0f89539b'
\set held_ticket 'i20aa67368c70d698b874bf7ce9c307b2f70e3ee9a9b07ba35d2c649d871710'
COPY morphreg.idem_receipts (key_hash, reserved_at, expires_at, ttl, attempt, held, state, cause, ticket_hash, fingerprint, namespace, key, kind, correlation, reply, error) FROM stdin;
41965391-eaa9-8386-e5a3-3a91f6ccc05f	2026-12-25 10:30:03.356693+00	2421-03-29 11:30:03.356716+00	01:00:00	1	f	in_flight	\N	\\xb95f261dec84a7bbc5cd072589054783	\\x850f7dc43910ff890f8879c0ed26fe697c93a067ad93a7d50f466a7028a9bf4e	shop	clé	order	\N	\N	\N
433a2231-d2f3-f079-17d8-a0b88bd9adad	2026-12-25 10:30:03.357288+00	2421-03-29 10:30:03.35731+00	3456000:00:00	1	f	done	\N	\\xd600bb7140c7f819f8e1c14b00286dbd	\N		done	\N	\N	{"order": 42}	\N
7dce0aac-9fc4-8e99-a663-226e201d9270	2026-12-25 10:30:03.357517+00	2421-03-29 10:30:03.357533+00	3456000:00:00	1	f	failed	\N	\\x830ab6e076f31d1bec14236a7a5a5ac2	\N		failed	\N	\N	\N	declined
a8a7d4d8-974a-ab9a-78c6-2e688480aea5	2026-12-25 10:30:03.357671+00	2421-03-29 10:30:03.358678+00	3456000:00:00	1	f	in_flight	\N	\\x65fcced38c6a94009af9bfcc57ad291e	\N		lapsed	\N	\N	\N	\N
dfe694a8-75f9-eeab-6a76-a1a9c64fec30	2026-12-25 10:30:03.357869+00	2421-03-29 10:30:03.357919+00	3456000:00:00	1	f	done	\N	\\xe9ae92425c61d2180fff1f348e17a54a	\\xb972d6c59fe9333fa0d2043077c6f1deef58f09a2138a596f31c32aed9b955a0		run	\N	\N	{"order": 7}	\N
20aa6736-8c70-d698-b874-bf7ce9c307b2	2026-12-25 10:30:03.358129+00	2421-03-29 11:30:03.358142+00	01:00:00	1	t	in_flight	\N	\\xa855df3e8de1af2aee6e86fb8732a566	\N		held	\N	{"reqId": 1}	{"id": 5, "reqId": 1}	\N
def7dd18-8bca-17af-fbb1-864946f04a30	2026-12-25 10:30:03.358324+00	2421-03-29 10:30:03.358337+00	3456000:00:00	1	f	done	observed	\\x499823bf293e67e36fe5c300ad06bd95	\N		observed	\N	{"id": 5}	{"id": 5, "reqId": 1}	\N
34da66d1-9cfa-4b77-8cbe-641c57a33dbc	2026-12-25 10:30:03.358467+00	2421-03-29 10:30:03.358479+00	3456000:00:00	1	f	failed	no_reply	\\x7ff84dc2e03df5f2739491b5b4d2ae75	\N		silent	\N	{"id": 5}	\N	\N
\.
