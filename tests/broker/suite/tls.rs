//! The TLS upgrade, HTTPS, and certificates.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use nsq_broker_tests::{Broker, CertificateAuthority, Client, Identity, Nsqd, Stream, wire};
use rustls::ClientConfig;
use rustls::version::{TLS12, TLS13};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

/// A certificate authority, and the files of a broker certificate that it has issued.
pub struct Pki {
    pub ca: CertificateAuthority,
    directory: TempDir,
}

impl Pki {
    pub fn generate() -> Self {
        let pki =
            Self { ca: CertificateAuthority::generate(), directory: tempfile::tempdir().unwrap() };
        let identity = pki.ca.issue("127.0.0.1");
        pki.write_pem("cert", &identity.certificate);
        pki.write_pem("key", &identity.key);
        pki.write_pem("root-ca-file", &pki.ca.pem());
        pki
    }

    fn write_pem(&self, name: &str, pem: &str) {
        fs::write(self.directory.path().join(name), pem).unwrap();
    }

    pub fn create_nsqd(&self) -> Nsqd {
        ["cert", "key", "root-ca-file"].into_iter().fold(create_nsqd(), |nsqd, name| {
            nsqd.with_flag(format!("--tls-{name}={}", self.directory.path().join(name).display()))
        })
    }
}

fn connect_with_tls(broker: &Broker, config: Arc<ClientConfig>) -> std::io::Result<Client> {
    broker.connect().upgrade(json!({}), Some(config))
}

/// Sends a POST with the body `x` over HTTPS, and returns the full response or the error text.
pub fn post_over_https(broker: &Broker, config: Arc<ClientConfig>, head: &str) -> String {
    let mut stream =
        Stream::new(TcpStream::connect(broker.address("HTTPS")).unwrap()).with_tls(config);
    let request = format!("POST {head}\r\nConnection: close\r\nContent-Length: 1\r\n\r\nx");
    let mut response = String::new();
    let result = stream.write_all(request.as_bytes()).and(stream.read_to_string(&mut response));
    result.map_or_else(|error| error.to_string(), |_| response)
}

fn can_publish_over_https(broker: &Broker, config: Arc<ClientConfig>) -> bool {
    post_over_https(broker, config, "/pub?topic=t HTTP/1.1").starts_with("HTTP/1.1 200")
}

#[test]
fn tls_1_2_and_1_3_deliver_messages_and_appear_in_stats() {
    let pki = Pki::generate();
    let broker = pki.create_nsqd().start();
    for (version, name) in [(&TLS12, "TLS1.2"), (&TLS13, "TLS1.3")] {
        let connect = || {
            connect_with_tls(&broker, pki.ca.create_client_config_with_versions(&[version], None))
                .unwrap()
        };
        let mut consumer = connect().subscribe(name, "c", 100);
        connect().publish_batch(name, &generate_large_bodies(300));
        assert_eq!(collect_sorted_bodies(&consumer.consume(300)), generate_large_bodies(300));
        let client = &broker.fetch_channel_stats(name, "c")["clients"][0];
        assert_eq!((&client["tls"], &client["tls_version"]), (&json!(true), &json!(name)));
        assert!(client["tls_cipher_suite"].as_str().unwrap().starts_with("TLS_"), "{client}");
    }
    broker.connect().publish("t", "TLS is not required");
}

#[test]
fn tls_is_declined_without_a_certificate() {
    let broker = create_nsqd().start();
    let mut client = broker.connect();
    let response = client
        .call(wire::encode_command("IDENTIFY", r#"{"feature_negotiation":true,"tls_v1":true}"#));
    assert!(response.summary().contains(r#""tls_v1":false"#), "{response:?}");
    client.publish("t", "plain");
    assert!(!broker.read_log().contains("HTTPS"));
}

#[test]
fn tls_required_rejects_plaintext_clients() {
    let pki = Pki::generate();
    for (flag, http_status) in [("-tls-required", 403), ("--tls-required=tcp-https", 200)] {
        let broker = pki.create_nsqd().with_flag(flag).start();
        for command in
            [b"SUB t c\n".to_vec(), b"NOP\n".to_vec(), wire::encode_command("PUB t", "plain")]
        {
            let mut client = broker.connect().identify(json!({}));
            client.send(command);
            assert_eq!(client.read_until_closed(), ["E_INVALID"]);
        }
        let response = broker.http().post("/pub?topic=other", "x");
        assert_eq!(response.status, http_status);
        if http_status == 403 {
            let port = broker.address("HTTPS").port();
            assert_eq!(response.json(), json!({ "message": "TLS_REQUIRED", "https_port": port }));
        }
        assert!(can_publish_over_https(&broker, pki.ca.create_client_config(None)));
        let mut consumer = connect_with_tls(&broker, pki.ca.create_client_config(None))
            .unwrap()
            .subscribe("t", "c", 5);
        assert_eq!(consumer.read_message().text(), "x");
        assert_eq!(consumer.round_trip(), []);
    }
}

#[test]
fn plaintext_commands_pipelined_after_a_tls_upgrade_are_not_executed() {
    let pki = Pki::generate();
    let broker = pki.create_nsqd().with_flag("--tls-required=tcp-https").start();
    let mut client = broker.connect();
    let identify =
        wire::encode_command("IDENTIFY", r#"{"feature_negotiation":true,"tls_v1":true}"#);
    client.send([identify, wire::encode_command("PUB t", "plaintext")].concat());
    client.read_frame_unbuffered().unwrap();
    let _ = client.stream.read_to_end(&mut Vec::new());
    assert!(broker.fetch_topic_stats("t").is_null());
}

#[test]
fn client_auth_policy_controls_certificate_verification() {
    let pki = Pki::generate();
    let (trusted, untrusted) =
        (pki.ca.issue("trusted"), CertificateAuthority::generate().issue("untrusted"));
    for (policy, accepts_untrusted) in [("require", true), ("require-verify", false)] {
        let broker =
            pki.create_nsqd().with_flag(format!("--tls-client-auth-policy={policy}")).start();
        let cases: [(Option<&Identity>, _); 3] =
            [(Some(&trusted), true), (Some(&untrusted), accepts_untrusted), (None, false)];
        for (identity, is_accepted) in cases {
            for version in [&TLS12, &TLS13] {
                let config = pki.ca.create_client_config_with_versions(&[version], identity);
                assert_eq!(
                    connect_with_tls(&broker, config.clone()).is_ok(),
                    is_accepted,
                    "{policy}"
                );
                assert_eq!(can_publish_over_https(&broker, config), is_accepted, "{policy}");
            }
        }
        assert_eq!(broker.connect().call("SUB t c\n").summary(), "E_INVALID");
        assert_eq!(broker.http().get("/ping").status, 403);
    }
}

#[test]
fn tls_min_version_rejects_older_clients() {
    let pki = Pki::generate();
    let broker = pki.create_nsqd().with_flag("--tls-min-version=tls1.3").start();
    assert!(
        connect_with_tls(&broker, pki.ca.create_client_config_with_versions(&[&TLS12], None))
            .is_err()
    );
    assert!(
        connect_with_tls(&broker, pki.ca.create_client_config_with_versions(&[&TLS13], None))
            .is_ok()
    );
}

#[test]
fn renewed_certificate_is_loaded_once_its_key_matches() {
    let (pki, next_ca) = (Pki::generate(), CertificateAuthority::generate());
    let broker = pki.create_nsqd().start();
    let mut existing_client = connect_with_tls(&broker, pki.ca.create_client_config(None)).unwrap();
    let renewed = next_ca.issue("127.0.0.1");
    pki.write_pem("cert", &renewed.certificate);
    assert!(connect_with_tls(&broker, pki.ca.create_client_config(None)).is_ok());
    pki.write_pem("key", &renewed.key);
    assert!(connect_with_tls(&broker, next_ca.create_client_config(None)).is_ok());
    assert!(can_publish_over_https(&broker, next_ca.create_client_config(None)));
    assert!(connect_with_tls(&broker, pki.ca.create_client_config(None)).is_err());
    existing_client.publish("t", "still connected");
}

#[test]
fn invalid_tls_files_are_reported_before_any_port_opens() {
    let other_key = CertificateAuthority::generate().issue("other").key;
    for (name, pem, expected_error) in [
        ("cert", "junk", "holds no certificate"),
        ("key", "junk", "--tls-key"),
        ("key", &other_key, "is not the key of"),
        ("root-ca-file", "", "--tls-root-ca-file"),
    ] {
        let pki = Pki::generate();
        pki.write_pem(name, pem);
        let nsqd = pki.create_nsqd().with_flag("--tls-client-auth-policy=require-verify");
        let log = nsqd.expect_startup_failure(&pki.directory.path().join("data"));
        assert!(log.contains(expected_error) && !log.contains("listening"), "{log}");
    }
}

#[test]
fn tls_handshake_times_out() {
    let broker = Pki::generate().create_nsqd().start();
    assert_eq!(Client::connect_without_magic(broker.address("HTTPS")).read_raw_frame(), None);
}
