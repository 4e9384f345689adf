//! What a long queue behind a dead gateway costs.

use std::time::{Duration, Instant};

use crate::contender::relaying_to;
use crate::load::Load;
use crate::report::{figure, heading, median, millis, row};
use crate::support::{Relay, free_port, web};
use crate::usage::{cpu_seconds, peak_megabytes};

const SAMPLE: usize = 20_000;
const NAMES: [&str; 7] = [
    "Messages accepted a second",
    "Peak resident memory, MB",
    "CPU while idle, % of a core",
    "Start-up, ms",
    "`queue` by id, ms",
    "`/metrics` uncached, ms",
    "`respool status`, ms",
];

pub async fn run(runs: u8) {
    let plan = relaying_to(free_port()).http();
    let mut on_empty = Vec::new();
    for _ in 0..runs {
        on_empty.push(accept_rate(&plan.clone().start().await).await);
    }
    let (mut relay, mut queued, mut columns) = (plan.start().await, 0, Vec::new());
    for size in [100_000_usize, 1_000_000] {
        Load::small(size.saturating_sub(queued).max(1)).send(relay.port).await;
        let mut rates = Vec::new();
        for _ in 0..runs {
            rates.push(accept_rate(&relay).await);
        }
        queued = size.max(queued + 1) + SAMPLE * usize::from(runs);
        assert_eq!(relay.sql("select queued from destinations"), [queued.to_string()]);
        columns.push([vec![median(rates)], costs(&mut relay).await].concat());
    }
    heading(&["Queued", "None", "100,000", "1,000,000"]);
    for (index, name) in NAMES.iter().enumerate() {
        let empty = if index == 0 { figure(median(on_empty.clone())) } else { String::new() };
        row(name, &[empty, figure(columns[0][index]), figure(columns[1][index])]);
    }
}

async fn accept_rate(relay: &Relay) -> f64 {
    rustix::fs::sync();
    let started = Instant::now();
    Load::small(SAMPLE).send(relay.port).await;
    SAMPLE as f64 / started.elapsed().as_secs_f64()
}

/// All of `NAMES` but the first.
async fn costs(relay: &mut Relay) -> Vec<f64> {
    const IDLE: Duration = Duration::from_secs(20);
    let cpu = cpu_seconds(relay.pid());
    tokio::time::sleep(IDLE).await;
    let idle = (cpu_seconds(relay.pid()) - cpu) / IDLE.as_secs_f64() * 100.0;
    let memory = peak_megabytes(relay);

    relay.stop().await;
    std::fs::remove_file(relay.path("log")).unwrap();
    let started = Instant::now();
    relay.start().await;
    relay.client().await;
    let start_up = millis(started);

    let id = relay.sql("select id from queue limit 1 offset 50000").remove(0);
    let started = Instant::now();
    assert_eq!(relay.sql(&format!("select * from queue where id = '{id}'")).len(), 1);
    let by_id = millis(started);

    let (request, started) = (web().get(relay.url("/metrics")), Instant::now());
    request.send().await.unwrap().error_for_status().unwrap();
    let metrics = millis(started);

    let started = Instant::now();
    relay.run("status").await.ok();
    vec![memory, idle, start_up, by_id, metrics, millis(started)]
}
