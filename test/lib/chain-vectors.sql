-- A chain whose hashes pin the record format. It must verify for ever.
INSERT INTO morphreg.chain_records
SELECT 'event', 'agent-a', '-', seq, thread_id, content, created_at::timestamptz,
       decode(lag(hash, 1, repeat('0', 64)) OVER (ORDER BY seq), 'hex'), decode(hash, 'hex')
FROM (VALUES (1, NULL, 'first', '2026-01-01 00:00:00+00',
              '1ff4d26e4e7c847e5450b881af8d19fb7cb2f810891503a93f6454e8b5b75b30'),
             (2, 't1', '{"b": 1.0, "a": "héllo ☃\n"}', '2026-01-01 00:00:01.5+00',
              'baaa9d2aba9991f554279ff7ea9aadcb441d6f8154d4b48ad4b6f0556e3b7191'),
             (3, '', '', '2026-01-01 00:00:02.123456+00',
              'bb705317d80f6e7836b40bf12d7f6f7504da2456c5fa4c66edf30d4d5621f1a8'))
     AS v(seq, thread_id, content, created_at, hash);
