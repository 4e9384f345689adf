//! A domain's word, in signed DNS, on its hosts' certificates.

use std::fs;
use std::process::Stdio;

use crate::support::*;

/// Sends to each domain, and gives how its mail was protected, or why it waits.
async fn outcomes(relay: &Relay, domains: &[&str]) -> Vec<String> {
    let mut outcomes = Vec::new();
    for domain in domains {
        let id = relay.submit(&[&format!("x@{domain}")]).await;
        let query = format!(
            "select iif(outcome = 'delivered', coalesce(tls, 'clear'), reply) from history where id = '{id}' and attempts > 0"
        );
        until("an attempt", || !relay.sql(&query).is_empty()).await;
        outcomes.push(relay.sql(&query).remove(0));
    }
    outcomes
}

#[tokio::test]
async fn only_signed_records_count_and_they_are_binding() {
    let (certificate, other) = (Certificate::for_names(&["mx.ta.test"]), Certificate::new());
    let hop = Hop::start().with_tls(&certificate, false);
    let port = hop.address.port();
    let _plain = Hop::down_at(([127, 0, 0, 2], port).into()).started();
    // A domain, its host's address, its record, which of the three is not signed, and the outcome.
    let cases = [
        ("ee", 1, format!("TLSA {}", certificate.tlsa(3)), 9, "TLSv1.3 (DANE)"),
        ("ta", 1, format!("TLSA {}", certificate.tlsa(2)), 9, "TLSv1.3 (DANE)"),
        (
            "name",
            1,
            format!("TLSA {}", certificate.tlsa(2)),
            9,
            "the DANE policy of name.test is not met: the TLS certificate of mx.name.test",
        ),
        ("wrong", 1, format!("TLSA {}", other.tlsa(3)), 9, "it matches no TLSA record"),
        ("stripped", 2, format!("TLSA {}", other.tlsa(1)), 9, "does not offer STARTTLS"),
        ("useless", 1, format!("TLSA {}", other.tlsa(1)), 9, "TLSv1.3"),
        ("bogus", 1, "SERVFAIL".into(), 9, "the DANE policy of bogus.test for mx.bogus.test cannot be learnt"),
        ("mx", 2, format!("TLSA {}", other.tlsa(3)), 0, "clear"),
        ("host", 2, "SERVFAIL".into(), 1, "clear"),
        ("record", 2, format!("TLSA {}", other.tlsa(3)), 2, "clear"),
    ];
    let mut zone = String::new();
    for (domain, address, record, unsigned, _) in &cases {
        let names = [format!("{domain}.test"), format!("mx.{domain}.test"), format!("_{port}._tcp.mx.{domain}.test")];
        zone += &format!("{} MX 10 {}\n{} A 127.0.0.{address}\n{} {record}\n", names[0], names[1], names[1], names[2]);
        zone.extend(
            names.iter().enumerate().filter(|(index, _)| index != unsigned).map(|(_, name)| format!("{name} SIGNED\n")),
        );
    }
    let dns = Nameserver::start(&zone).await;
    let mut relay = Relay::by_mx(&dns, &hop).outbound("dane = true").start().await;

    for (domain, _, _, _, expected) in &cases {
        assert_has(&outcomes(&relay, &[&format!("{domain}.test")]).await[0], expected);
    }

    assert_has(relay.run("probe --to x@wrong.test").await.out, "the DANE policy of wrong.test is not met");
    relay.reload(Relay::by_mx(&dns, &hop)).await;
    relay.drained().await;
}

#[tokio::test]
#[ignore = "needs Unbound and Knot's kzonesign"]
async fn a_really_signed_zone_is_obeyed() {
    let (certificate, folder, dns_port) = (Certificate::new(), tempfile::TempDir::new().unwrap(), free_port());
    let hop = Hop::start().with_tls(&certificate, false);
    let (port, home) = (hop.address.port(), folder.path().display());
    fs::write(folder.path().join("cert.pem"), &certificate.chain).unwrap();
    let script = format!(
        r#"cd {home}; PATH=/usr/sbin:$PATH
        key=$(openssl x509 -in cert.pem -noout -pubkey | openssl pkey -pubin -outform der | sha256sum | cut -c-64)
        printf '%s\n' '$ORIGIN signed.example.' '$TTL 60' '@ SOA ns root 1 60 60 600 60' '@ NS ns' 'ns A 127.0.0.1' \
            'good MX 1 mx1' 'alias MX 1 link' 'wrong MX 1 mx2' 'forged MX 1 mx3' 'none MX 1 mx4' 'link CNAME mx1' mx{{1,2,3,4}}' A 127.0.0.1' \
            "_{port}._tcp.mx1 TLSA 3 1 1 $key" "_{port}._tcp.mx2 TLSA 3 0 1 $key" "_{port}._tcp.mx3 TLSA 3 1 2 $key$key" > zone
        printf 'database:\n storage: {home}\nzone:\n - domain: signed.example\n   storage: {home}\n   file: zone\n   dnssec-signing: on\n' > knot.conf
        mkdir out; kzonesign -c knot.conf -o out signed.example
        grep -P '\sDNSKEY\s+257' out/* > anchor
        grep -vP 'mx3.*RRSIG\s+TLSA' out/* > signed
        printf '%s\n' server: 'interface: 127.0.0.1@{dns_port}' 'username: ""' 'chroot: ""' 'pidfile: ""' 'use-syslog: no' 'outgoing-interface: 127.0.0.1' \
            'do-ip6: no' 'trust-anchor-file: {home}/anchor' 'local-zone: . refuse' 'local-zone: signed.example transparent' auth-zone: 'name: signed.example' \
            'zonefile: {home}/signed' 'for-downstream: no' > unbound.conf"#
    );
    run("bash", &["-ec", &script], b"").await.ok();
    let mut unbound = tokio::process::Command::new("/usr/sbin/unbound");
    let _unbound = unbound
        .arg("-dc")
        .arg(folder.path().join("unbound.conf"))
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    until("Unbound", || std::net::TcpStream::connect(("127.0.0.1", dns_port)).is_ok()).await;
    let relay =
        Relay::through("[]").nameserver(dns_port).outbound(&format!("mx_port = {port}\ndane = true")).start().await;

    let found = outcomes(
        &relay,
        &[
            "good.signed.example",
            "alias.signed.example",
            "none.signed.example",
            "wrong.signed.example",
            "forged.signed.example",
        ],
    )
    .await;

    assert_eq!(found[..3], ["TLSv1.3 (DANE)", "TLSv1.3 (DANE)", "TLSv1.3"]);
    assert_has(&found[3], "it matches no TLSA record");
    assert_has(&found[4], "cannot be learnt");
}
