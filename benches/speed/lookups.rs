//! What the operator's questions cost with a very large repository.

use std::time::Instant;

use crate::report::{figure, heading, median, millis, row};
use crate::support::{Postgres, Relay, web};

const QUEUED: usize = 1_000_000;
const SCATTER: &str =
    "update spool_recipient set domain = 'd' || (cast(id as bigint) % 20000) || '.test', deferral = 'own', class = 'own',
    due_at = due_at + 86400000 where id like '0%'";
const FAIL: &str =
    "insert into spool_destination (processor, domain, fault, symptom, failing_since, next_probe_at, last_error)
    select distinct processor, domain, 'network', 'unreachable', 1, 99999999999999, 'refused' from spool_recipient
    where domain like 'd%0.test'";
const HISTORY: &str = "with recursive n(i) as (select 10000000 union all select i + 1 from n where i < 11999999)
    insert into spool_history (id, ordinal, sender, recipient, subject, message_id, received_at, outcome, finished_at, attempts, reply)
    select '1000000' || i, 0, 'shop@example.test', 'u' || (i % 500000) || '@example.test', 'Your order ' || i,
           i || '@shop.test', 1, 'delivered', 99999999999999, 1, '250 2.0.0 Ok' from n";
const QUESTIONS: [&str; 7] = [
    "status",
    "/metrics",
    "/api/v1/status",
    "/api/v1/destinations?limit=20",
    "history --recipient u7@example.test",
    "history --message-id 10000007@shop.test",
    "history --search nothing",
];

pub async fn run() {
    let mut relay = with_one_deferred("").await;
    relay.multiply(QUEUED);
    relay.database().execute_batch(&[SCATTER, FAIL, HISTORY].join(";")).unwrap();
    let on_sqlite = ask_all(&mut relay).await;
    drop(relay);

    let server = Postgres::start("", &[]);
    let mut relay = with_one_deferred(&format!("repository = '{}'", server.url)).await;
    server.multiply(QUEUED);
    for statement in [SCATTER, FAIL, HISTORY] {
        server.psql(statement);
    }
    // This folds the counters, as a relay would have done while the mail came.
    relay.run("queue retry 000000000000002").await.ok();
    server.psql("vacuum analyze");
    let on_postgres = ask_all(&mut relay).await;

    heading(&["1,000,000 queued at 20,000 domains, 2,000,000 finished: ms", "SQLite", "PostgreSQL"]);
    for (index, question) in QUESTIONS.iter().enumerate() {
        row(&format!("`{question}`"), &[figure(on_sqlite[index]), figure(on_postgres[index])]);
    }
}

async fn with_one_deferred(retry: &str) -> Relay {
    let mut relay = Relay::through("[]").retry(retry).http().start().await;
    relay.submit(&["r@example.test"]).await;
    relay.logs("deferred").await;
    relay.stop().await;
    relay
}

async fn ask_all(relay: &mut Relay) -> Vec<f64> {
    relay.start().await;
    rustix::fs::sync();
    let (client, mut medians) = (web(), Vec::new());
    for question in QUESTIONS {
        let mut times = Vec::new();
        for _ in 0..5 {
            let started = Instant::now();
            if question.starts_with('/') {
                client.get(relay.url(question)).send().await.unwrap().error_for_status().unwrap();
            } else {
                relay.run(question).await.ok();
            }
            times.push(millis(started));
        }
        medians.push(median(times));
    }
    medians
}
