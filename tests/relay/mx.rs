//! Finding the next hop in DNS.

use crate::support::*;

fn by_mx(dns: &Nameserver, hop: &Hop) -> Plan {
    Relay::by_mx(dns, hop).more("[processor.error]\nbounce = false")
}

/// Another hop on the same port, at 127.0.0.2.
fn beside(hop: &Hop) -> Hop {
    Hop::down_at(([127, 0, 0, 2], hop.address.port()).into()).started()
}

#[tokio::test]
async fn every_form_of_mx_is_delivered_in_the_first_attempt() {
    let zone = "
        mx.test A 127.0.0.1
        plain.test MX 10 mx.test
        implicit.test A 127.0.0.1
        alias.test CNAME plain.test
        indirect.test MX 10 other-name.test
        other-name.test CNAME mx.test
        xn--bcher-kva.test MX 10 mx.test
        odd.test MX 10 m_x.test
        m_x.test A 127.0.0.1
        dead.test MX 10 nowhere.test
        dead.test MX 20 dual.test
        dual.test AAAA ::1
        dual.test A 127.0.0.1";
    let (dns, hop) = (Nameserver::start(zone).await, Hop::start());
    let relay = by_mx(&dns, &hop).start().await;

    let domains = [
        "Plain.test",
        "implicit.test",
        "alias.test",
        "indirect.test",
        "bücher.test",
        "odd.test",
        "dead.test",
        "[127.0.0.1]",
    ];
    for domain in domains {
        relay.submit(&[&format!("b@{domain}")]).await;
    }

    relay.shows("select outcome, count(*) from attempts group by 1", &["delivered|8"]).await;
}

#[tokio::test]
async fn the_preferred_host_goes_first_and_equals_share_the_mail() {
    let mut zone = "one.test A 127.0.0.1\ntwo.test A 127.0.0.2\n".to_owned();
    for number in 0..30 {
        zone += &format!("d{number}.equal.test MX 5 one.test\nd{number}.equal.test MX 5 two.test\n");
        zone += &format!("d{number}.ranked.test MX 20 one.test\nd{number}.ranked.test MX 10 two.test\n");
    }
    let (dns, one) = (Nameserver::start(&zone).await, Hop::start());
    let (_two, relay) = (beside(&one), by_mx(&dns, &one).start().await);

    for number in 0..30 {
        relay.submit(&[&format!("b@d{number}.equal.test"), &format!("b@d{number}.ranked.test")]).await;
    }

    relay.drained().await;
    let hosts = |kind: &str| {
        relay.sql(&format!(
            "select distinct substr(remote, 1, 3) from attempts where recipient like '%{kind}%' order by 1"
        ))
    };
    assert_eq!((hosts("equal"), hosts("ranked")), (vec!["one".into(), "two".into()], vec!["two".into()]));
}

#[tokio::test]
async fn a_domain_that_takes_no_mail_is_rejected_and_a_dns_fault_is_not() {
    let zone = "null.test MX 0 .\nnull.test A 127.0.0.1\nbroken.test SERVFAIL\nreferred.test NS elsewhere.test";
    let (dns, hop) = (Nameserver::start(zone).await, Hop::start());
    let relay = by_mx(&dns, &hop).start().await;

    relay.submit(&["b@null.test", "b@unknown.test", "b@broken.test", "b@referred.test"]).await;

    let ended = "select recipient, cause, substr(last_error, 1, 6) from dead_letters order by 1";
    relay.shows(ended, &["b@null.test|rejected|5.1.10", "b@unknown.test|rejected|5.1.2 "]).await;
    relay
        .shows(
            "select destination, fault from destinations order by 1",
            &["broken.test|network", "referred.test|network"],
        )
        .await;
    assert!(hop.heard("CONNECT").is_empty());
}

#[tokio::test]
async fn an_mx_that_is_the_relay_itself_is_a_loop() {
    let (dns, port) = (Nameserver::start("loop.test MX 10 me.test\nme.test A 127.0.0.1").await, free_port());
    let own = format!("[[listener]]\naddress = '127.0.0.1:{port}'\n[processor.error]\nbounce = false");
    let relay =
        Relay::through("[]").nameserver(dns.port).outbound(&format!("mx_port = {port}")).more(&own).start().await;

    relay.submit(&["b@loop.test"]).await;

    relay.shows("select last_error from dead_letters", &["5.4.6 mail for loop.test loops back to this relay"]).await;
}

#[tokio::test]
async fn no_dns_failure_of_a_gateway_is_final() {
    let (dns, hop) = (Nameserver::start("gateway.test SERVFAIL").await, Hop::start());
    let plan = Relay::through(&format!("'gateway.test:{}'", hop.address.port()));
    let relay = plan.nameserver(dns.port).outbound("timeout = '1s'").start().await;
    relay.submit(&["b@example.test"]).await;

    for (attempts, next_zone) in [("1", "gateway.test SILENT"), ("2", ""), ("3", "gateway.test A 127.0.0.1")] {
        relay.shows("select attempts from stuck_mail", &[attempts]).await;
        dns.serve(next_zone);
        relay.run("queue retry --all").await.ok();
    }

    relay.shows("select outcome from attempts", &["deferred", "deferred", "deferred", "delivered"]).await;
}

#[tokio::test]
async fn one_attempt_tries_at_most_five_addresses() {
    let first = Hop::start().on("CONNECT", "421 4.3.2 not now");
    let at = |last: u8| Hop::down_at(([127, 0, 0, last], first.address.port()).into());
    let others: Vec<Hop> = (2..=8).map(|last| at(last).started().on("CONNECT", "421 4.3.2 not now")).collect();
    let zone: String = (1..=8).map(|n| format!("many.test MX {n} mx{n}.test\nmx{n}.test A 127.0.0.{n}\n")).collect();
    let dns = Nameserver::start(&zone).await;
    let relay = by_mx(&dns, &first).start().await;

    relay.submit(&["bob@many.test"]).await;

    relay.shows("select attempts from queue", &["1"]).await;
    assert_eq!(others.iter().chain([&first]).map(|hop| hop.heard("CONNECT").len()).sum::<usize>(), 5);
}
