-- Format 3. One transaction, so a kill leaves format 2 as it was.

-- A pause of the destination with no domain now holds for its whole processor.
DROP VIEW spool_destination_rows;
CREATE VIEW spool_destination_rows AS
SELECT k.processor, k.domain, coalesce(nullif(k.domain, ''), p.gateway, k.processor) AS destination,
       CASE WHEN 1 IN (d.paused, whole.paused) THEN 'paused' WHEN d.fault IS NOT NULL THEN 'failing' ELSE 'up' END AS state,
       k.queued, d.fault, coalesce(d.failures, 0) AS failures, d.failing_since, d.next_probe_at, d.last_error
FROM (SELECT processor, domain, CAST(sum(recipients) AS BIGINT) AS queued
      FROM (SELECT processor, domain, recipients FROM spool_tallies WHERE processor <> ''
            UNION ALL
            SELECT processor, domain, 0 FROM spool_destination WHERE paused = 1 OR fault IS NOT NULL) AS parts
      GROUP BY processor, domain) AS k
LEFT JOIN spool_processor p ON p.name = k.processor
LEFT JOIN spool_destination d ON d.processor = k.processor AND d.domain = k.domain
LEFT JOIN spool_destination whole ON whole.processor = k.processor AND whole.domain = ''
WHERE k.queued > 0 OR d.paused = 1 OR d.fault IS NOT NULL;

-- Each queued recipient with the cause of its wait. Mail that a rate or a pause keeps back uses
-- none of its schedule meanwhile, and mail behind a failure timer lasts until the next probe.
DROP VIEW spool_waits;
CREATE VIEW spool_waits AS
SELECT w.*,
       CASE WHEN w.cause = 'failing' THEN max(w.gives_up_at, w.earliest_at)
            ELSE w.gives_up_at + max(0, w.earliest_at - w.scheduled_at) END AS schedule_ends_at
FROM (SELECT r.*, p.gateway, p.rate, d.fault, d.refusals, d.last_error AS destination_error,
             CASE WHEN r.held_by IS NOT NULL THEN 'held'
                  WHEN 1 IN (d.paused, whole.paused) THEN 'paused'
                  WHEN d.fault IS NOT NULL THEN 'failing'
                  WHEN r.state = 'waiting' AND p.rate_until / 1000 >= unixepoch() AND r.due_at <= p.rate_until THEN 'rate'
                  WHEN r.deferral IN ('message', 'sender', 'domain') THEN r.deferral
                  WHEN r.deferral IS NOT NULL THEN 'deferred' END AS cause,
             max(r.due_at, coalesce(d.next_probe_at, 0), coalesce(p.rate_until, 0),
                 CASE WHEN 1 IN (d.paused, whole.paused) THEN unixepoch() * 1000 ELSE 0 END) AS earliest_at
      FROM spool_recipient r
      LEFT JOIN spool_processor p ON p.name = r.processor
      LEFT JOIN spool_destination d ON d.processor = r.processor AND d.domain = r.domain
      LEFT JOIN spool_destination whole ON whole.processor = r.processor AND whole.domain = '') AS w;
