//! The PostgreSQL backend: one queue for any number of relays.

mod schema;
mod url;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, future, stream};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{AsyncMessage, Client, Statement};

use super::error::{Error, Result};
use super::sql::{Backend, Connection, Dialect, Fields, Owned, Purpose, Sql, Value, borrowed};
use crate::clock::Timestamp;
use crate::config::Secret;
use crate::repository::Role;

/// A relay that stalls inside a transaction must not keep its rows from the others for long.
/// A commit must be synced, whatever the server's default.
const WRITING: &str = "SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '5s';
    SET plan_cache_mode = force_generic_plan;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    LISTEN respool";
/// Queue tables swing between empty and huge faster than statistics follow. These settings leave
/// only the plans that take an index in its order, and stop early.
const BY_INDEX: &str = "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off; SET jit = off;";
const SEARCHING: &str = "SET enable_seqscan = off; SET jit = off";
/// On an empty table any index looks as good as the right one, so no plan is kept for long.
const PLAN_LIFE: Duration = Duration::from_secs(1);

pub struct Postgres {
    server: url::Server,
    /// Of the host that last answered.
    primary: AtomicUsize,
    /// Names the lock that each of this process's transactions holds. One whose answer was lost is
    /// thus over before the next begins, which then sees what it did.
    write_lock: i64,
}

/// The URL with no password, if it is a good one.
pub fn name_of_url(url: &Secret) -> Result<String> {
    parse(url).map(|server| server.name())
}

fn parse(url: &Secret) -> Result<url::Server> {
    url::Server::parse(url).map_err(|error| Error::Failed(format!("bad repository URL: {error:#}")))
}

impl Postgres {
    pub fn open(url: &Secret, role: Role) -> Result<Self> {
        let postgres = Self { server: parse(url)?, primary: AtomicUsize::new(0), write_lock: fastrand::i64(..) };
        let migrated = postgres.session(Purpose::Searching).and_then(|mut session| schema::prepare(&mut session, role));
        migrated.map_err(|error| Error::Failed(format!("cannot use the repository {}: {error}", postgres.name())))?;
        Ok(postgres)
    }

    /// With the first host that takes writes.
    fn session(&self, purpose: Purpose) -> Result<PostgresSession> {
        let hosts = self.server.hosts.iter().enumerate();
        let mut failures = Vec::new();
        for (index, host) in hosts.clone().cycle().skip(self.primary.load(Ordering::Relaxed)).take(hosts.len()) {
            match self.session_with(host, purpose) {
                Ok(session) => {
                    self.primary.store(index, Ordering::Relaxed);
                    return Ok(session);
                }
                Err(error) => failures.push(format!("{}: {error}", url::host_name(host))),
            }
        }
        Err(Error::Unavailable(failures.join("; ")))
    }

    fn session_with(&self, host: &tokio_postgres::Config, purpose: Purpose) -> Result<PostgresSession> {
        let runtime = Handle::current();
        let patience = host.get_connect_timeout().copied().unwrap_or(Duration::from_secs(5));
        let (client, mut connection) = wait(&runtime, patience, host.connect(self.server.tls.clone()))?;
        // Announcements may have been missed before this connection.
        let changed = Arc::new(AtomicBool::new(true));
        let flag = changed.clone();
        let driver = runtime.spawn(async move {
            let mut messages = stream::poll_fn(move |context| connection.poll_message(context));
            while let Some(Ok(message)) = messages.next().await {
                flag.fetch_or(matches!(message, AsyncMessage::Notification(_)), Ordering::Relaxed);
            }
        });
        let (setup, patience) = match purpose {
            Purpose::Writing => ([BY_INDEX, WRITING].concat(), 15),
            Purpose::Reading => ([BY_INDEX, "SET plan_cache_mode = force_custom_plan"].concat(), 20),
            Purpose::Searching => (SEARCHING.into(), 60),
        };
        let session = PostgresSession {
            client,
            runtime,
            driver: driver.abort_handle(),
            changed,
            patience: Duration::from_secs(patience),
            write_lock: self.write_lock,
            prepared: HashMap::new(),
            planned_at: Instant::now(),
            unsent: Vec::new(),
        };
        session.wait(session.client.batch_execute(&setup))?;
        Ok(session)
    }
}

impl Backend for Postgres {
    fn connect(&self, purpose: Purpose) -> Result<Box<dyn Connection>> {
        Ok(Box::new(self.session(purpose)?))
    }

    fn name(&self) -> String {
        self.server.name()
    }

    fn is_shared(&self) -> bool {
        true
    }
}

struct PostgresSession {
    client: Client,
    runtime: Handle,
    driver: AbortHandle,
    changed: Arc<AtomicBool>,
    patience: Duration,
    write_lock: i64,
    prepared: HashMap<String, Statement>,
    planned_at: Instant,
    /// Sent together, so that a whole group commit takes one round trip.
    unsent: Vec<Unsent>,
}

struct Unsent {
    statement: Statement,
    params: Vec<Owned>,
    must_change_one: bool,
}

impl PostgresSession {
    fn send_later(&mut self, sql: &str, params: &[Value<'_>], must_change_one: bool) -> Result<()> {
        let statement = self.prepare(sql)?;
        let params = params.iter().copied().map(Owned::from).collect();
        self.unsent.push(Unsent { statement, params, must_change_one });
        Ok(())
    }

    fn wait<T>(&self, work: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>) -> Result<T> {
        wait(&self.runtime, self.patience, work).inspect_err(|error| {
            if let Error::Unavailable(_) = error {
                self.driver.abort();
            }
        })
    }

    fn prepare(&mut self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.prepared.get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.wait(self.client.prepare(&translate(sql)))?;
        // Each kind of search has a text of its own.
        if self.prepared.len() >= 256 {
            self.prepared.clear();
        }
        self.prepared.insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    /// Sends what is unsent and then `last`, without waiting in between.
    fn flush<T>(
        &self,
        unsent: &[Unsent],
        last: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let answer = self.wait(async {
            // A request is queued when it is first polled, which keeps them in order.
            let mut sent = Vec::with_capacity(unsent.len());
            for Unsent { statement, params, .. } in unsent {
                let mut request = Box::pin(future::maybe_done(self.client.execute_raw(statement, borrowed(params))));
                let _ = futures_util::poll!(request.as_mut());
                sent.push(request);
            }
            let all_hit = async {
                for (mut request, unsent) in sent.into_iter().zip(unsent) {
                    request.as_mut().await;
                    let changed = request.as_mut().take_output().transpose()?;
                    // What follows a miss may fail because of it, so the miss is what counts.
                    if unsent.must_change_one && changed != Some(1) {
                        return Ok(false);
                    }
                }
                Ok::<_, tokio_postgres::Error>(true)
            };
            let (all_hit, last) = future::join(all_hit, last).await;
            if all_hit? { last.map(Some) } else { Ok(None) }
        })?;
        answer.ok_or(Error::Overtaken)
    }
}

fn wait<T>(
    runtime: &Handle,
    patience: Duration,
    work: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    let result = runtime.block_on(async { tokio::time::timeout(patience, tokio::task::unconstrained(work)).await });
    Ok(result.map_err(|_| Error::Unavailable("PostgreSQL did not answer in time".into()))??)
}

/// Leaves out SQLite's index hints, and writes parameters as PostgreSQL does.
fn translate(sql: &str) -> String {
    let mut parts = sql.split("INDEXED BY ");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    plain.extend(parts.map(|part| part.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_')));
    plain.replace('?', "$")
}

impl Sql for PostgresSession {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn run(&mut self, sql: &str, params: &[Value<'_>]) -> Result<()> {
        self.send_later(sql, params, false)
    }

    fn run_on_one(&mut self, sql: &str, params: &[Value<'_>]) -> Result<()> {
        self.send_later(sql, params, true)
    }

    fn change(&mut self, sql: &str, params: &[Value<'_>]) -> Result<u64> {
        let statement = self.prepare(sql)?;
        let unsent = std::mem::take(&mut self.unsent);
        self.flush(&unsent, self.client.execute_raw(&statement, params))
    }

    fn each(
        &mut self,
        sql: &str,
        params: &[Value<'_>],
        visit: &mut dyn FnMut(&mut Fields<'_>) -> Result<()>,
    ) -> Result<()> {
        let statement = self.prepare(sql)?;
        let unsent = std::mem::take(&mut self.unsent);
        let params: Vec<&(dyn ToSql + Sync)> = params.iter().map(|param| param as _).collect();
        for row in self.flush(&unsent, self.client.query(&statement, &params))? {
            let values: std::result::Result<Vec<Value<'_>>, _> =
                (0..row.len()).map(|column| row.try_get(column)).collect();
            visit(&mut Fields::new(&values?))?;
        }
        Ok(())
    }

    fn announce(&mut self) -> Result<()> {
        self.run("NOTIFY respool", &[])
    }
}

impl Connection for PostgresSession {
    fn begin(&mut self) -> Result<()> {
        if self.planned_at.elapsed() > PLAN_LIFE {
            self.planned_at = Instant::now();
            self.run("DISCARD PLANS", &[])?;
        }
        self.run("BEGIN ISOLATION LEVEL READ COMMITTED", &[])?;
        self.run("SELECT pg_advisory_xact_lock(?1)", &[Value::Int(self.write_lock)])
    }

    fn commit(&mut self) -> Result<()> {
        // What these did must be known while it can still be undone.
        if self.unsent.iter().any(|unsent| unsent.must_change_one) {
            let unsent = std::mem::take(&mut self.unsent);
            self.flush(&unsent, future::ok(()))?;
        }
        self.change("COMMIT", &[]).map(drop)
    }

    fn roll_back(&mut self) {
        self.unsent.clear();
        if self.wait(self.client.batch_execute("ROLLBACK")).is_err() {
            self.driver.abort();
        }
    }

    fn is_broken(&self) -> bool {
        self.client.is_closed() || self.driver.is_finished()
    }

    fn has_changed(&mut self) -> Result<bool> {
        Ok(self.changed.swap(false, Ordering::Relaxed))
    }

    fn server_time(&mut self) -> Result<Option<Timestamp>> {
        (self as &mut dyn Sql).value("SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)", &[])
    }

    /// That is autovacuum's job.
    fn shrink(&mut self) -> Result<bool> {
        Ok(false)
    }
}

type WireResult<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

impl ToSql for Value<'_> {
    fn to_sql(&self, kind: &Type, out: &mut bytes::BytesMut) -> WireResult<IsNull> {
        match *self {
            Self::Null => Ok(IsNull::Yes),
            Self::Int(number) if *kind == Type::INT4 => i32::try_from(number)?.to_sql(kind, out),
            Self::Int(number) => number.to_sql_checked(kind, out),
            Self::Text(text) => text.to_sql_checked(kind, out),
            Self::Bytes(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Value<'a> {
    fn from_sql(kind: &Type, raw: &'a [u8]) -> WireResult<Self> {
        Ok(match *kind {
            Type::INT8 => Self::Int(i64::from_sql(kind, raw)?),
            Type::INT4 => Self::Int(i32::from_sql(kind, raw)?.into()),
            Type::TEXT => Self::Text(<&str>::from_sql(kind, raw)?),
            _ => Self::Bytes(raw),
        })
    }

    fn from_sql_null(_: &Type) -> WireResult<Self> {
        Ok(Self::Null)
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(refusal) if *refusal.code() == SqlState::DISK_FULL => Self::Full,
            Some(refusal) if *refusal.code() == SqlState::LOCK_NOT_AVAILABLE => {
                Self::Locked("another PostgreSQL session; see pg_stat_activity")
            }
            Some(refusal) if *refusal.code() == SqlState::T_R_DEADLOCK_DETECTED => Self::Overtaken,
            // After a fail-over, a new connection finds the new primary.
            Some(refusal)
                if refusal.severity() != "FATAL" && *refusal.code() != SqlState::READ_ONLY_SQL_TRANSACTION =>
            {
                Self::Failed(format!("PostgreSQL: {}", refusal.message()))
            }
            Some(refusal) => Self::Unavailable(format!("PostgreSQL: {}", refusal.message())),
            None => Self::Unavailable(format!("PostgreSQL: {:#}", anyhow::Error::from(error))),
        }
    }
}
