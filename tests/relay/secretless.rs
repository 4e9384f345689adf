//! Logins with no shared secret and no person.

use std::collections::HashMap;

use serde_json::json;

use crate::support::*;

type Form = HashMap<String, String>;

/// What the token server is asked by an application with a certificate, and by a service account.
async fn requests(certificate: &Certificate) -> (String, [Form; 2]) {
    let (hop, tokens) = (Hop::start().offering(&["AUTH XOAUTH2"]), TokenServer::start().await);
    let url = format!("{}/token", tokens.url);
    let account = json!({ "type": "service_account", "client_email": "robot@p.test", "private_key": certificate.key, "token_uri": url });
    let plan = Relay::to(&hop)
        .file("app.pem", &certificate.chain)
        .file("app.key", &certificate.key)
        .file("key.json", &format!("\u{feff}{account:#}"));
    let entra = plan.clone().outbound(&tokens.config()).outbound("certificate = 'app.pem'\nkey = 'app.key'");
    let google = plan.outbound(
        "provider = 'gmail'\ntls = 'none'\nusername = 'me@example.test'\noauth2 = { service_account = 'key.json' }",
    );
    for (count, plan) in [(1, entra), (2, google)] {
        let relay = plan.start().await;
        relay.submit(&["b@example.test"]).await;
        assert_has(
            hop.mails(count).await[count - 1].login.as_ref().unwrap(),
            "user=me@example.test auth=Bearer access-",
        );
    }
    let forms = tokens.state().requests.clone();
    (url, forms.try_into().unwrap())
}

#[tokio::test]
async fn a_certificate_or_a_service_account_gets_a_token() {
    let (_, [entra, google]) = requests(&Certificate::rsa(100)).await;

    assert_eq!(entra["grant_type"], "client_credentials");
    assert_eq!(entra["client_assertion_type"], "urn:ietf:params:oauth:client-assertion-type:jwt-bearer");
    assert_eq!((&*google["grant_type"], google.len()), ("urn:ietf:params:oauth:grant-type:jwt-bearer", 2));
}

const VERIFY: &str = "import base64, hashlib, jwt, ssl, sys
from cryptography import x509
pem, (url, entra, google) = sys.stdin.read(), sys.argv[1:]
key = x509.load_pem_x509_certificate(pem.encode()).public_key()
thumbprint = base64.urlsafe_b64encode(hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).digest()).rstrip(b'=').decode()
assert jwt.get_unverified_header(entra)['x5t#S256'] == thumbprint
for token, algorithm in (entra, 'PS256'), (google, 'RS256'):
    claims = jwt.decode(token, key, algorithms=[algorithm], audience=url, options={'require': ['exp', 'iat', 'nbf', 'jti']})
    print(claims['iss'], claims['sub'], claims.get('scope'), claims['exp'] - claims['iat'])";

#[tokio::test]
#[ignore = "needs python3-jwt"]
async fn another_library_verifies_our_assertions() {
    let certificate = Certificate::rsa(100);
    let (url, [entra, google]) = requests(&certificate).await;

    let ran = run(
        "/usr/bin/python3",
        &["-c", VERIFY, &url, &entra["client_assertion"], &google["assertion"]],
        certificate.chain.as_bytes(),
    )
    .await;

    assert_eq!(ran.ok(), "app app None 540\nrobot@p.test me@example.test https://mail.google.com/ 3600\n");
}

#[tokio::test]
async fn check_tells_of_a_wrong_key_and_of_a_certificate_that_ends() {
    let (certificate, tokens) = (Certificate::rsa(5), TokenServer::start().await);
    let plan = Relay::through("'hop.test'")
        .outbound(&tokens.config())
        .outbound("certificate = 'app.pem'\nkey = 'app.key'")
        .file("app.pem", &certificate.chain);

    let wrong = plan.clone().file("app.key", &Certificate::rsa(5).key).prepare();
    assert_has(wrong.run("check").await.failed(2), "is not the key of");

    let relay = plan.file("app.key", &certificate.key).start().await;
    assert_has(relay.run("check").await.err, "app.pem ends");
    relay.says("status", "app.pem ends").await;
}

#[tokio::test]
async fn a_connector_knows_us_by_our_certificate_and_our_address() {
    let (ours, theirs) = (Certificate::new(), Certificate::new());
    let hop = Hop::start().for_clients_with(&ours, &theirs);
    let plan = Relay::to(&hop).trusting(&theirs).outbound("source_address = ['::1', '127.0.0.9']");
    let mut relay = plan.clone().start().await;
    relay.submit(&["b@example.test"]).await;
    relay.shows("select state from destinations", &["failing"]).await;

    relay
        .reload(
            plan.outbound("certificate = 'c.pem'\nkey = 'c.key'").file("c.pem", &ours.chain).file("c.key", &ours.key),
        )
        .await;

    relay.shows("select outcome, tls from history", &["delivered|TLSv1.3 (verified)"]).await;
    assert_eq!(hop.state().peers[0].to_string(), "127.0.0.9");
}
