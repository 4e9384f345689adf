-- Format 2. One transaction, so a kill leaves format 1 as it was.

-- The public views are replaced in place, which keeps their grants and the operator's views over them.
ALTER VIEW spool_queue_rows RENAME TO spool_queue_rows_1;
ALTER VIEW spool_dead_rows RENAME TO spool_dead_rows_1;

-- `token` now counts a row's changes, and `claim` names the send that has it. A claimed row is
-- `sending` even if it is held; `held_by` is empty for the operator's hold.
ALTER TABLE spool_recipient ADD COLUMN claim BIGINT;
UPDATE spool_recipient SET held_by = coalesce(held_by, ''), node = NULL WHERE state = 'held';
UPDATE spool_recipient SET state = 'waiting', node = NULL WHERE state = 'sending';

-- The address in the From field.
ALTER TABLE spool_message ADD COLUMN author TEXT;

-- Whose fault the last failure was, and whether the recipient was ever refused while other mail got through.
ALTER TABLE spool_recipient ADD COLUMN is_at_fault BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spool_recipient ADD COLUMN deferral TEXT;
UPDATE spool_recipient SET deferral = CASE blames_destination WHEN 1 THEN 'destination' ELSE 'own' END
WHERE last_error IS NOT NULL;
DROP INDEX spool_by_blame;
ALTER TABLE spool_recipient DROP COLUMN blames_destination;
CREATE INDEX spool_by_blame ON spool_recipient (processor, domain) WHERE deferral IN ('destination', 'suspected');

-- As JSON: who has been refused during a suspected pause, and whose mail is known to be at fault.
ALTER TABLE spool_destination ADD COLUMN suspicion TEXT;
ALTER TABLE spool_destination ADD COLUMN culprits TEXT;
ALTER TABLE spool_destination ADD COLUMN refusals BIGINT NOT NULL DEFAULT 0;

-- When a relay last had reason to look at it again.
ALTER TABLE spool_destination ADD COLUMN changed_at BIGINT NOT NULL DEFAULT 0;
CREATE INDEX spool_destination_by_change ON spool_destination (changed_at);

-- For mail that another node has queued.
CREATE INDEX spool_by_time ON spool_recipient (due_at) WHERE state = 'waiting' AND due_at > 0;

-- What each rate has counted of the sends from `since` on. A send's `id` now ends in its domain.
CREATE TABLE spool_rate (
    processor         TEXT NOT NULL,
    rate              TEXT NOT NULL,
    counts_recipients BIGINT NOT NULL,
    allowed           BIGINT NOT NULL,
    since             BIGINT NOT NULL,
    used              BIGINT NOT NULL,
    PRIMARY KEY (processor, rate)
);

-- Format 1 kept only the words of a fault.
ALTER TABLE spool_destination ADD COLUMN symptom TEXT;
UPDATE spool_destination SET symptom =
    CASE WHEN fault = 'network' AND last_error LIKE 'DNS%' THEN 'dns'
         WHEN fault = 'network' THEN 'unreachable'
         WHEN fault = 'busy' THEN 'turned_away'
         WHEN fault = 'quota' THEN 'quota'
         WHEN last_error LIKE '%OAuth2%' THEN 'token_refused'
         WHEN last_error LIKE '%certificate%' THEN 'certificate'
         WHEN last_error LIKE '%TLS%' THEN 'no_tls'
         WHEN last_error LIKE '530%' THEN 'login_required'
         ELSE 'login_refused' END
WHERE fault IS NOT NULL;

-- What the operator did to a recipient. A relay logs and counts those made on the command line.
CREATE TABLE spool_command (
    id         TEXT COLLATE "C" NOT NULL,
    ordinal    BIGINT NOT NULL,
    seq        BIGINT NOT NULL,
    recipient  TEXT NOT NULL,
    made_at    BIGINT NOT NULL,
    command    TEXT NOT NULL,
    is_failure BIGINT NOT NULL,
    is_logged  BIGINT NOT NULL,
    PRIMARY KEY (id, ordinal, seq)
);

CREATE INDEX spool_command_unlogged ON spool_command (seq) WHERE is_logged = 0;

-- What a sender is still to be told, while the message's other recipients are under way.
CREATE TABLE spool_notice (
    id          TEXT COLLATE "C" NOT NULL,
    ordinal     BIGINT NOT NULL,
    kind        TEXT NOT NULL,
    address     TEXT NOT NULL,
    orcpt       TEXT,
    cause       TEXT,
    attempts    BIGINT NOT NULL,
    remote      TEXT,
    reply       TEXT,
    retry_until BIGINT,
    due_at      BIGINT NOT NULL,
    PRIMARY KEY (id, ordinal, kind)
);
CREATE INDEX spool_notice_by_due ON spool_notice (due_at);

-- A dead letter's failure report, which is withdrawn once all that it tells of is replayed.
ALTER TABLE spool_dead ADD COLUMN report TEXT;
ALTER TABLE spool_message ADD COLUMN failures_told BIGINT;

-- As JSON: what only that relay knows of itself.
ALTER TABLE spool_node ADD COLUMN vitals TEXT;

-- What rules made of mail. `held_by` begins with # for a rule. `priority` is null unless some rule sets one.
ALTER TABLE spool_message ADD COLUMN send_as TEXT;
ALTER TABLE spool_recipient ADD COLUMN original TEXT;
ALTER TABLE spool_recipient ADD COLUMN rules TEXT;
ALTER TABLE spool_recipient ADD COLUMN priority TEXT;
ALTER TABLE spool_dead ADD COLUMN original TEXT;
ALTER TABLE spool_dead ADD COLUMN rules TEXT;
CREATE INDEX spool_by_priority ON spool_recipient (processor, domain, priority, due_at, id)
    WHERE state = 'waiting' AND priority IS NOT NULL;

-- Whether the refresh token was got without the client's secret or certificate. Format 1 did not keep that.
ALTER TABLE spool_oauth ADD COLUMN is_public BIGINT;

-- Domains' MTA-STS policies, as they were fetched.
CREATE TABLE spool_policy (
    domain     TEXT PRIMARY KEY,
    policy_id  TEXT NOT NULL,
    policy     TEXT NOT NULL,
    fetched_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX spool_policy_by_age ON spool_policy (expires_at);

-- The counts of rules with `over`, in slots that each leave the window at one time.
CREATE TABLE spool_count (
    counter    TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    amount     BIGINT NOT NULL,
    PRIMARY KEY (counter, expires_at)
);
CREATE INDEX spool_count_by_age ON spool_count (expires_at);

-- One row for each recipient that has left the queue. Format 1 kept no subject or size of delivered mail.
ALTER TABLE spool_attempt ADD COLUMN tls TEXT;
CREATE TABLE spool_history (
    id          TEXT COLLATE "C" NOT NULL,
    ordinal     BIGINT NOT NULL,
    sender      TEXT NOT NULL,
    recipient   TEXT NOT NULL,
    subject     TEXT,
    message_id  TEXT,
    size        BIGINT,
    username    TEXT,
    client      TEXT,
    received_at BIGINT NOT NULL,
    outcome     TEXT NOT NULL,
    finished_at BIGINT NOT NULL,
    attempts    BIGINT NOT NULL,
    remote      TEXT,
    tls         TEXT,
    reply       TEXT,
    original_recipient TEXT,
    rule        TEXT,
    PRIMARY KEY (id, ordinal)
);
INSERT INTO spool_history (id, ordinal, sender, recipient, subject, message_id, size, username, client, received_at,
                           outcome, finished_at, attempts, reply)
SELECT x.id, x.ordinal, m.sender, x.address, m.subject, m.message_id, m.size, m.login, m.client, m.received_at,
       'failed', x.failed_at, x.attempts, x.last_error
FROM spool_dead x JOIN spool_message m ON m.id = x.id;
INSERT INTO spool_history (id, ordinal, sender, recipient, received_at, outcome, finished_at, attempts, remote, reply)
SELECT a.id, a.ordinal, a.sender, a.recipient, g.first_at, CASE a.outcome WHEN 'deferred' THEN 'deleted' ELSE a.outcome END,
       a.attempted_at, g.tries, a.remote, a.reply
FROM (SELECT id, ordinal, min(attempted_at) AS first_at, count(*) AS tries, max(seq) AS seq
      FROM spool_attempt GROUP BY id, ordinal) AS g
JOIN spool_attempt a ON a.id = g.id AND a.ordinal = g.ordinal AND a.seq = g.seq
WHERE NOT EXISTS (SELECT 1 FROM spool_recipient r WHERE r.id = g.id AND r.ordinal = g.ordinal)
ON CONFLICT DO NOTHING;
CREATE INDEX spool_history_by_recipient ON spool_history (lower(recipient), id, ordinal);
CREATE INDEX spool_history_by_original ON spool_history (lower(original_recipient), id, ordinal)
    WHERE original_recipient IS NOT NULL;
CREATE INDEX spool_history_by_message_id ON spool_history (lower(message_id), id, ordinal);

-- Our own reports that were delivered. The other totals no longer count reports.
ALTER TABLE spool_activity ADD COLUMN reports BIGINT NOT NULL DEFAULT 0;

-- When it last got mail through, to within a second, and as JSON the run of refusals since then.
ALTER TABLE spool_processor ADD COLUMN delivered_at BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spool_processor ADD COLUMN streak TEXT;

-- The hooks in force, each under a digest of its target, and the events that they are still owed.
CREATE TABLE spool_hook (
    hook          TEXT PRIMARY KEY,
    number        BIGINT NOT NULL,
    name          TEXT NOT NULL,
    failing_since BIGINT,
    error         TEXT,
    dropped       BIGINT NOT NULL DEFAULT 0,
    dropped_at    BIGINT,
    is_alerted    BIGINT NOT NULL DEFAULT 0
);
CREATE TABLE spool_event (
    hook     TEXT NOT NULL,
    due_at   BIGINT NOT NULL,
    seq      BIGINT NOT NULL,
    id       TEXT NOT NULL,
    made_at  BIGINT NOT NULL,
    failures BIGINT NOT NULL,
    body     TEXT NOT NULL,
    PRIMARY KEY (hook, due_at, seq)
);

CREATE INDEX spool_by_age ON spool_recipient (id) WHERE state = 'waiting';

-- Recipients by destination and class: `held`, `untried`, a deferral, or with no processor `dead`. `further` are those
-- that are not their message's first. Rows that are being sent are left out, so mail that goes at once costs no count.
CREATE TABLE spool_tally (
    processor  TEXT NOT NULL,
    domain     TEXT NOT NULL,
    class      TEXT NOT NULL,
    recipients BIGINT NOT NULL,
    further    BIGINT NOT NULL,
    PRIMARY KEY (processor, domain, class)
);
CREATE INDEX spool_tally_empty ON spool_tally (processor) WHERE recipients = 0;
INSERT INTO spool_tally (processor, domain, class, recipients, further)
SELECT processor, domain, CASE WHEN held_by IS NOT NULL THEN 'held' ELSE coalesce(deferral, 'untried') END,
       count(*), count(nullif(ordinal, 0))
FROM spool_recipient GROUP BY 1, 2, 3
UNION ALL SELECT '', '', 'dead', count(*), 0 FROM spool_dead;

-- Nodes would wait for each other at a tally's row. They add rows here, which a relay folds in each second.
CREATE TABLE spool_tally_change (LIKE spool_tally);
CREATE FUNCTION spool_count() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    r spool_recipient;
    step BIGINT := TG_ARGV[0];
BEGIN
    IF step > 0 THEN r := NEW; ELSE r := OLD; END IF;
    INSERT INTO spool_tally_change (processor, domain, class, recipients, further)
    VALUES (r.processor, r.domain, CASE WHEN r.held_by IS NOT NULL THEN 'held' ELSE coalesce(r.deferral, 'untried') END,
            step, step * least(r.ordinal, 1));
    RETURN NULL;
END $$;
CREATE TRIGGER spool_count_new AFTER INSERT OR UPDATE ON spool_recipient
    FOR EACH ROW WHEN (NEW.state <> 'sending') EXECUTE FUNCTION spool_count('1');
CREATE TRIGGER spool_count_old AFTER UPDATE OR DELETE ON spool_recipient
    FOR EACH ROW WHEN (OLD.state <> 'sending') EXECUTE FUNCTION spool_count('-1');
CREATE FUNCTION spool_count_dead() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO spool_tally_change (processor, domain, class, recipients, further)
    VALUES ('', '', 'dead', CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END, 0);
    RETURN NULL;
END $$;
CREATE TRIGGER spool_count_dead AFTER INSERT OR DELETE ON spool_dead FOR EACH ROW EXECUTE FUNCTION spool_count_dead();

-- The counts in parts, to be added up.
CREATE VIEW spool_tallies AS
SELECT processor, domain, class, recipients, further, 0 AS is_sending FROM spool_tally WHERE recipients <> 0 OR further <> 0
UNION ALL
SELECT processor, domain, class, CAST(sum(recipients) AS BIGINT), CAST(sum(further) AS BIGINT), 0
FROM spool_tally_change GROUP BY 1, 2, 3
UNION ALL
SELECT processor, domain, CASE WHEN held_by IS NOT NULL THEN 'held' ELSE coalesce(deferral, 'untried') END,
       count(*), count(nullif(ordinal, 0)), 1
FROM spool_recipient WHERE state = 'sending' GROUP BY 1, 2, 3;

CREATE OR REPLACE VIEW spool_destination_rows AS
SELECT k.processor, k.domain, coalesce(nullif(k.domain, ''), p.gateway, k.processor) AS destination,
       CASE WHEN d.paused = 1 THEN 'paused' WHEN d.fault IS NOT NULL THEN 'failing' ELSE 'up' END AS state,
       k.queued, d.fault, coalesce(d.failures, 0) AS failures, d.failing_since, d.next_probe_at, d.last_error
FROM (SELECT processor, domain, CAST(sum(recipients) AS BIGINT) AS queued
      FROM (SELECT processor, domain, recipients FROM spool_tallies WHERE processor <> ''
            UNION ALL
            SELECT processor, domain, 0 FROM spool_destination WHERE paused = 1 OR fault IS NOT NULL) AS parts
      GROUP BY processor, domain) AS k
LEFT JOIN spool_processor p ON p.name = k.processor
LEFT JOIN spool_destination d ON d.processor = k.processor AND d.domain = k.domain
WHERE k.queued > 0 OR d.paused = 1 OR d.fault IS NOT NULL;

-- The history of those that are still queued.
CREATE VIEW spool_open_rows AS
SELECT r.id, r.ordinal, m.sender, r.address AS recipient, m.subject, m.message_id, m.size, m.login AS username, m.client,
       m.received_at, CASE WHEN r.held_by IS NULL THEN 'queued' ELSE 'held' END AS outcome,
       CAST(NULL AS BIGINT) AS finished_at, r.attempts,
       (SELECT remote FROM spool_attempt a WHERE a.id = r.id AND a.ordinal = r.ordinal ORDER BY seq DESC LIMIT 1) AS remote,
       (SELECT tls FROM spool_attempt a WHERE a.id = r.id AND a.ordinal = r.ordinal ORDER BY seq DESC LIMIT 1) AS tls,
       r.last_error AS reply, r.original AS original_recipient, r.rules AS rule
FROM spool_recipient r JOIN spool_message m ON m.id = r.id;

-- Each queued recipient with the cause of its wait. Mail that a rate or a pause keeps back uses
-- none of its schedule meanwhile, and mail behind a failure timer lasts until the next probe.
CREATE VIEW spool_waits AS
SELECT w.*,
       CASE WHEN w.cause = 'failing' AND w.gives_up_at IS NOT NULL THEN greatest(w.gives_up_at, w.earliest_at)
            ELSE w.gives_up_at + greatest(0, w.earliest_at - w.scheduled_at) END AS schedule_ends_at
FROM (SELECT r.*, p.gateway, p.rate, d.fault, d.refusals, d.last_error AS destination_error,
             CASE WHEN r.held_by IS NOT NULL THEN 'held'
                  WHEN d.paused = 1 THEN 'paused'
                  WHEN d.fault IS NOT NULL THEN 'failing'
                  WHEN r.state = 'waiting' AND p.rate_until / 1000 >= CAST(floor(extract(epoch FROM now())) AS BIGINT) AND r.due_at <= p.rate_until THEN 'rate'
                  WHEN r.deferral IN ('message', 'sender', 'domain') THEN r.deferral
                  WHEN r.deferral IS NOT NULL THEN 'deferred' END AS cause,
             greatest(r.due_at, coalesce(d.next_probe_at, 0), coalesce(p.rate_until, 0),
                 CASE WHEN d.paused = 1 THEN CAST(floor(extract(epoch FROM now())) AS BIGINT) * 1000 ELSE 0 END) AS earliest_at
      FROM spool_recipient r
      LEFT JOIN spool_processor p ON p.name = r.processor
      LEFT JOIN spool_destination d ON d.processor = r.processor AND d.domain = r.domain) AS w;

-- The public views with their keys, and with times still as numbers. Causes become words here.

CREATE VIEW spool_queue_rows AS
SELECT w.id, w.ordinal, m.sender, w.address AS recipient, m.subject, m.message_id, m.size,
       m.login AS username, m.client, w.state AS stored_state, w.processor, w.domain,
       coalesce(nullif(w.domain, ''), w.gateway, w.processor) AS destination,
       CASE WHEN w.held_by IS NULL THEN w.state ELSE 'held' END AS state, w.attempts, m.received_at,
       CASE WHEN w.state = 'waiting' AND coalesce(w.cause, '') <> 'paused' THEN w.earliest_at END AS next_attempt_at,
       CASE WHEN w.held_by IS NULL
            THEN least(w.schedule_ends_at, w.expires_at) END AS gives_up_at,
       w.original_error, w.last_error,
       greatest(0, CAST(floor(extract(epoch FROM now())) AS BIGINT) - m.received_at / 1000) AS age_seconds,
       w.cause,
       CASE w.cause
            WHEN 'held' THEN 'held by ' || CASE substr(w.held_by, 1, 1) WHEN '' THEN 'the operator'
                   WHEN '#' THEN 'rule ' || substr(w.held_by, 2) ELSE 'processor ' || w.held_by END
                             || coalesce(': ' || w.last_error, '')
            WHEN 'paused' THEN 'destination paused by the operator'
            WHEN 'failing' THEN 'destination failing (' || w.fault || '): '
                 || CASE WHEN w.refusals > 1 THEN 'has refused the last ' || w.refusals || ' messages: ' ELSE '' END
                 || w.destination_error
            WHEN 'message' THEN 'deferred: ' || w.last_error || ' (the hop refuses this message, and takes others)'
            WHEN 'sender' THEN 'deferred: ' || w.last_error || ' (the hop refuses mail from this sender)'
            WHEN 'domain' THEN 'deferred: ' || w.last_error || ' (the hop refuses mail to this domain)'
            WHEN 'rate' THEN 'waiting for the rate limit of ' || w.rate
            WHEN 'deferred' THEN 'deferred: ' || w.last_error END AS reason
FROM spool_waits w
JOIN spool_message m ON m.id = w.id;

CREATE VIEW spool_dead_rows AS
SELECT x.id, x.ordinal, m.sender, x.address AS recipient, m.subject, m.message_id, m.login AS username, m.client,
       x.processor, x.source_processor,
       x.domain, x.cause, x.attempts, m.received_at, x.failed_at, x.original_error, x.last_error
FROM spool_dead x
JOIN spool_message m ON m.id = x.id;

-- The public views.

CREATE OR REPLACE VIEW queue AS
SELECT id, sender, recipient, subject, message_id, size, processor, destination, state, attempts,
       to_timestamp(received_at / 1000) AS received_at,
       to_timestamp(next_attempt_at / 1000) AS next_attempt_at,
       to_timestamp(gives_up_at / 1000) AS gives_up_at,
       original_error, last_error
FROM spool_queue_rows;

CREATE OR REPLACE VIEW stuck_mail AS
SELECT id, sender, recipient, subject, message_id, size, processor, destination, state, attempts,
       to_timestamp(received_at / 1000) AS received_at,
       to_timestamp(next_attempt_at / 1000) AS next_attempt_at,
       to_timestamp(gives_up_at / 1000) AS gives_up_at,
       original_error, last_error, age_seconds, reason
FROM spool_queue_rows
WHERE cause IS NOT NULL;

CREATE OR REPLACE VIEW dead_letters AS
SELECT id, sender, recipient, subject, message_id, processor, source_processor, cause, attempts,
       to_timestamp(received_at / 1000) AS received_at,
       to_timestamp(failed_at / 1000) AS failed_at,
       original_error, last_error
FROM spool_dead_rows;

DROP VIEW spool_queue_rows_1;
DROP VIEW spool_dead_rows_1;

CREATE VIEW history AS
SELECT id, sender, recipient, subject, message_id, size, username, client,
       to_timestamp(received_at / 1000) AS received_at, outcome,
       to_timestamp(finished_at / 1000) AS finished_at, attempts, remote, tls, reply, original_recipient, rule
FROM (SELECT * FROM spool_history UNION ALL SELECT * FROM spool_open_rows) AS h;
