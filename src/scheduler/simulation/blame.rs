//! Bad senders, bad domains and blocks of the whole account, mixed with good mail at one gateway.

use super::network::Words;
use super::*;
use crate::retry::SmtpStep;

const GATEWAY: &str = "[processor.outbound]\ngateway = 'hop.test'\n[processor.error]\nbounce = false";
/// A delivery takes this long on the simulated network.
const SEND: Duration = Duration::from_millis(200);

fn cases() -> impl Iterator<Item = (u64, (SmtpStep, Words))> {
    let steps = [SmtpStep::Mail, SmtpStep::Rcpt, SmtpStep::Dot].into_iter();
    (1..).zip(steps.flat_map(|step| [(step, Words::Known), (step, Words::Unknown)]))
}

fn refuse(world: &World, part: &'static str, step: SmtpStep, words: Words) {
    world.network.state.lock().refusals.push((part, step, words));
}

/// Ten minutes of good mail, with bursts from a bad sender and to a bad domain. Gives when each good one came.
async fn mixed_traffic(world: &World, random: &mut fastrand::Rng, round: u32) -> Vec<(String, Instant)> {
    let mut good = Vec::new();
    for step in 0..40 {
        for number in 0..random.u32(..3) * random.u32(..8) {
            let (sender, domain) = if step % 8 < 4 { ("spammer", "d0") } else { ("s0", "shunned") };
            world
                .submit_from(&format!("{sender}@home.test"), &[&format!("bad{round}x{step}x{number}@{domain}.test")])
                .await;
        }
        let to = format!("good{round}x{step}@d{}.test", random.u32(..10));
        world.submit_from(&format!("s{}@home.test", random.u32(..10)), &[&to]).await;
        good.push((to, Instant::now()));
        sleep(Duration::from_millis(random.u64(..30_000))).await;
    }
    sleep(Duration::from_secs(5)).await;
    good
}

fn assert_prompt(world: &World, good: &[(String, Instant)], case: &str) {
    for (to, submitted) in good {
        let arrived = world.network.state.lock().deliveries.get(to).map(|times| times[0] - *submitted);
        assert!(arrived.is_some_and(|wait| wait <= Duration::from_secs(2) + SEND), "{case}: {to} took {arrived:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn good_mail_does_not_wait_for_bad_and_a_block_is_neither_hammered_nor_bounced() {
    for (seed, (step, words)) in cases() {
        let world = World::start(GATEWAY).await;
        let mut random = fastrand::Rng::with_seed(seed);
        let case = format!("{step:?} {words:?}");
        refuse(&world, "spammer", step, words);
        refuse(&world, "shunned", SmtpStep::Rcpt, words);
        assert_prompt(&world, &mixed_traffic(&world, &mut random, 0).await, &case);

        refuse(&world, "@", step, words);
        for number in 0..300 {
            let to = format!("blocked{number}@d{}.test", number % 10);
            world.submit_from(&format!("s{}@home.test", number / 10 % 10), &[&to]).await;
            sleep(Duration::from_millis(60)).await;
        }
        let tries = world.network.state.lock().tries.iter().filter(|(to, _)| to.starts_with("blocked")).count();
        assert!(words == Words::Unknown || tries <= 40, "{case}: {tries} tries");
        sleep(Duration::from_hours(2)).await;
        let all_tries = world.network.state.lock().tries.clone();
        let retries: usize =
            all_tries.iter().filter(|(to, _)| to.starts_with("blocked")).map(|(_, at)| at.len() - 1).sum();
        assert!(retries <= 15, "{case}: {retries} retries");
        let dead = world.rows(View::Dead).await;
        let bounced = dead.iter().filter(|row| row.text("recipient").starts_with("blocked")).count();
        assert!(bounced <= if words == Words::Known { 0 } else { 5 }, "{case}: {bounced} bounced");

        world.network.state.lock().refusals.pop();
        sleep(Duration::from_mins(61)).await;
        let delivered = world.network.state.lock().deliveries.keys().filter(|to| to.starts_with("blocked")).count();
        assert_eq!(delivered + bounced, 300, "{case}");
        assert_prompt(&world, &mixed_traffic(&world, &mut random, 1).await, &case);

        let waiting = world.rows(View::Queue).await;
        assert!(waiting.iter().all(|row| row.text("recipient").starts_with("bad")), "{case}");
        let has_rejected = world.rows(View::Dead).await.iter().any(|row| row.text("recipient").starts_with("bad"));
        assert_eq!(has_rejected, words == Words::Unknown, "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn kept_mail_outlasts_a_week_switched_off() {
    let mut world = World::start(GATEWAY).await;
    refuse(&world, "@", SmtpStep::Dot, Words::Unknown);
    for number in 0..30 {
        world.submit(&[&format!("n{number}@a.test")]).await;
    }
    sleep(Duration::from_secs(10)).await;

    world.network.state.lock().refusals.clear();
    world.switch_off_for(Duration::from_hours(7 * 24)).await;
    sleep(Duration::from_mins(1)).await;

    assert_eq!(world.network.state.lock().deliveries.len(), 25);
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_rate_and_then_a_short_outage_use_up_no_schedule() {
    let config = "[retry]\ndelay_time = '2*10m'\n[processor.outbound]\ngateway = 'hop.test'\nrate = '1/minute'";
    let world = World::start(config).await;
    for number in 0..60 {
        world.submit(&[&format!("n{number}@a.test")]).await;
    }
    sleep(Duration::from_mins(30)).await;

    world.take_down("", Duration::from_mins(17));
    sleep(Duration::from_hours(2)).await;

    let tries = world.network.state.lock().tries.clone();
    assert!((0..60).all(|number| tries.contains_key(&format!("n{number}@a.test"))));
}
