//! A domain's policy on which hosts may have its mail.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::support::*;

const ZONE: &str =
    "a.test MX 10 mx.a.test\nmx.a.test A 127.0.0.1\nb.test MX 10 mx.a.test\n_mta-sts.a.test TXT v=STSv1; id=1\n";

/// Serves one answer over HTTPS. Only root may have port 443, so it is usually reached as a proxy.
struct PolicyHost {
    port: u16,
    answer: Arc<Mutex<String>>,
}

impl PolicyHost {
    async fn start(address: &str, certificate: &Certificate) -> Self {
        let (listener, acceptor) = (TcpListener::bind(address).await.unwrap(), certificate.acceptor());
        let host = Self { port: listener.local_addr().unwrap().port(), answer: Arc::default() };
        let (answer, is_proxy) = (host.answer.clone(), host.port != 443);
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let mut request = Vec::with_capacity(4096);
                if is_proxy {
                    stream.read_buf(&mut request).await.unwrap();
                    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                }
                let Ok(mut stream) = acceptor.accept(stream).await else { continue };
                stream.read_buf(&mut request).await.unwrap();
                assert_has(String::from_utf8_lossy(&request), "GET /.well-known/mta-sts.txt ");
                let answer = answer.lock().clone();
                stream.write_all(answer.as_bytes()).await.unwrap();
                let _ = stream.shutdown().await;
            }
        });
        host
    }

    fn serve(&self, mode: &str, mx: &str) {
        let policy = format!("version: STSv1\r\nmode: {mode}\r\nmx: {mx}\r\nmax_age: 86400\r\n");
        *self.answer.lock() =
            format!("HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n{policy}");
    }

    fn proxy(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

async fn cast(hop: &Hop, certificate: &Certificate) -> (Nameserver, PolicyHost, Plan) {
    let (dns, host) = (Nameserver::start(ZONE).await, PolicyHost::start("127.0.0.1:0", certificate).await);
    let plan = Relay::by_mx(&dns, hop).trusting(certificate).outbound("tls = 'opportunistic'");
    let plan = plan.under(&["env", "NO_PROXY=", &format!("HTTPS_PROXY={}", host.proxy())]);
    (dns, host, plan)
}

#[tokio::test]
async fn a_policy_is_kept_across_a_restart_until_a_new_one_is_announced() {
    let certificate = Certificate::for_names(&["mta-sts.a.test", "mx.a.test"]);
    let hop = Hop::start().with_tls(&certificate, false);
    let (dns, host, plan) = cast(&hop, &certificate).await;
    host.serve("enforce", "*.a.test");
    let mut relay = plan.start().await;
    relay.submit(&["x@a.test"]).await;
    relay.shows("select tls from history", &["TLSv1.3 (MTA-STS)"]).await;

    relay.kill();
    dns.serve("a.test MX 10 evil.test\nevil.test A 127.0.0.1");
    relay.start().await;
    relay.submit(&["x@a.test"]).await;
    let unmet = "the MTA-STS policy of a.test is not met: it names *.a.test, and not the MX host evil.test";
    assert_has(relay.says("status", "TLS policy not met").await, unmet);
    assert_has(relay.run("probe --to x@a.test").await.out, unmet);

    relay.kill();
    dns.serve("a.test MX 10 evil.test\nevil.test A 127.0.0.1\n_mta-sts.a.test TXT v=STSv1; id=2;");
    host.serve("testing", "*.a.test");
    relay.start().await;
    relay.run("destination retry --all").await.ok();
    relay.shows("select tls from history order by id", &["TLSv1.3 (MTA-STS)", "TLSv1.3"]).await;
}

#[tokio::test]
async fn a_host_with_no_tls_or_the_wrong_certificate_gets_only_other_domains_mail() {
    let certificate = Certificate::for_names(&["mta-sts.a.test"]);
    for (hop, problem) in
        [(Hop::start(), "does not offer STARTTLS"), (Hop::start().with_tls(&certificate, false), "is not trusted")]
    {
        let (_dns, host, plan) = cast(&hop, &certificate).await;
        host.serve("enforce", "mx.a.test");
        let relay = plan.start().await;
        // Its connection is there to be used again.
        relay.submit(&["x@b.test"]).await;
        relay.drained().await;

        relay.submit(&["x@a.test"]).await;
        assert_has(relay.says("status", "the MTA-STS policy of a.test is not met").await, problem);
        relay.submit(&["y@b.test"]).await;

        assert_eq!(hop.recipients_of(2).await, ["x@b.test", "y@b.test"]);
    }
}

#[tokio::test]
async fn a_policy_that_cannot_be_trusted_or_is_turned_off_holds_no_mail() {
    let certificate = Certificate::for_names(&["mta-sts.a.test"]);
    for (old, new, setting) in [
        ("200 OK", "302 Found", ""),
        ("text/plain", "text/html", ""),
        ("STSv1", "STSv9", ""),
        ("", "", "mta_sts = false"),
    ] {
        let hop = Hop::start();
        let (_dns, host, plan) = cast(&hop, &certificate).await;
        host.serve("enforce", "other.test");
        let answer = host.answer.lock().replace(old, new);
        *host.answer.lock() = answer;
        let relay = plan.outbound(setting).start().await;

        relay.submit(&["x@a.test"]).await;

        assert_eq!(hop.recipients_of(1).await, ["x@a.test"]);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_policy_host_is_found_through_our_own_nameserver() {
    let certificate = Certificate::for_names(&["mta-sts.a.test", "mx.a.test"]);
    let (hop, host) =
        (Hop::start().with_tls(&certificate, false), PolicyHost::start("127.84.61.1:443", &certificate).await);
    let dns = Nameserver::start(&format!("{ZONE}mta-sts.a.test A 127.84.61.1")).await;
    host.serve("enforce", "mx.a.test");
    let relay = Relay::by_mx(&dns, &hop)
        .file("ca.pem", &certificate.authority)
        .under(&["env", "NO_PROXY=*", "SSL_CERT_FILE=ca.pem"])
        .start()
        .await;

    relay.submit(&["x@a.test"]).await;

    relay.shows("select tls from history", &["TLSv1.3 (MTA-STS)"]).await;
}

#[tokio::test]
async fn dane_lifts_the_policy_only_for_a_host_from_a_signed_mx_answer() {
    let certificate = Certificate::for_names(&["mta-sts.a.test"]);
    let hop = Hop::start().with_tls(&certificate, false);
    let (dns, host, plan) = cast(&hop, &certificate).await;
    host.serve("enforce", "mx.a.test");
    let signed_host = |name: &str| {
        let record = format!("_{}._tcp.{name}", hop.address.port());
        format!("{name} A 127.0.0.1\n{name} SIGNED\n{record} TLSA {}\n{record} SIGNED\n", certificate.tlsa(3))
    };
    let policy = "_mta-sts.a.test TXT v=STSv1; id=1\n";
    dns.serve(&format!("{policy}a.test MX 10 evil.test\n{}", signed_host("evil.test")));
    let relay = plan.outbound("dane = true").start().await;
    relay.submit(&["b@a.test"]).await;
    relay.logs("and not the MX host evil.test").await;

    dns.serve(&format!("{policy}{}", signed_host("a.test")));
    relay.run("destination retry --all").await.ok();
    relay.logs("and not the MX host a.test").await;

    assert!(hop.heard("MAIL").is_empty());
}

#[tokio::test]
async fn only_so_many_silent_policy_hosts_are_waited_for_at_once() {
    let (hop, silent) = (Hop::start(), Hop::start().on("CONNECT", HANG));
    let dns = Nameserver::start("* A 127.0.0.1\n* TXT v=STSv1; id=1").await;
    let proxy = format!("HTTPS_PROXY=http://{}", silent.address);
    let relay = Relay::by_mx(&dns, &hop).retry("threads = 1000").under(&["env", "NO_PROXY=", &proxy]).start().await;
    let open_files = || std::fs::read_dir(format!("/proc/{}/fd", relay.pid())).unwrap().count();

    crate::stalls::submit_to_domains(&relay, 700, MESSAGE).await;

    silent.hears("CONNECT", 700).await;
    assert!(open_files() < 600, "{} files are open", open_files());
}
