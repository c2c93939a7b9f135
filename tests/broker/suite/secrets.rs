//! Secrets appear neither in the debug log nor in configuration errors.

use std::fs;

use nsq_broker_tests::mock::HttpServer;
use nsq_broker_tests::{CertificateAuthority, wire};

use crate::support::*;

#[track_caller]
fn assert_logged_without_secret(log: &str, expected_error: &str) {
    // The second pattern is the `Debug` output of the secret as a byte slice.
    let has_secret = log.contains("hush") || log.contains("104, 117, 115, 104");
    assert!(log.contains(expected_error) && !has_secret, "{log}");
}

#[test]
fn client_and_auth_server_secrets_are_not_logged() {
    let (server, token) = (
        HttpServer::start(None, |request| (500, request.to_owned())),
        tempfile::NamedTempFile::new().unwrap(),
    );
    fs::write(&token, "hush-token").unwrap();
    let broker = create_nsqd()
        .with_flag("--log-level=debug")
        .with_flag(format!("--admin-token-file={}", token.path().display()))
        .with_flag(format!("--auth-http-address=http://nsq:hush@{}/auth?key=hush", server.address))
        .start();
    for command in [&wire::encode_command("AUTH", "hush")[..], b"hush\n", b"SUB t hush!\n"] {
        let mut client = broker.connect();
        client.send(command);
        assert_eq!(client.read_until_closed().len(), 1);
    }
    for (secret, status) in [("hush-token", 200), ("hush-wrong", 403)] {
        let http = broker.http().with_header("Authorization", &format!("Bearer {secret}"));
        assert_eq!(http.post("/topic/create?topic=t", "").status, status);
    }
    assert_eq!(server.requests().len(), 2);
    assert_logged_without_secret(&broker.read_log(), "500 Internal Server Error");
}

#[test]
fn secrets_in_invalid_settings_are_not_logged() {
    let directory = tempfile::tempdir().unwrap();
    let write_file = |name: &str, text: &str| {
        fs::write(directory.path().join(name), text).unwrap();
        directory.path().join(name).display().to_string()
    };
    let url = "ftp://nsq:hush@auth.test/?key=hush";
    let create_config_flag =
        |name, line: String| format!("--config={}", write_file(name, &format!("\n{line}")));
    let certificate =
        write_file("cert", &CertificateAuthority::generate().issue("nsqd.test").certificate);
    let single_line_key =
        write_file("key", r"-----BEGIN PRIVATE KEY-----\nhush\n-----END PRIVATE KEY-----\n");
    for (flags, expected_error) in [
        (format!("--auth-http-address={url}"), "'ftp://auth.test/'"),
        (format!("--auth-http-adress={url}"), "--auth-http-address"),
        (url.to_owned(), "unexpected argument"),
        ("--lookupd-tcp-address=nsq:hush@127.0.0.1:1".to_owned(), "HOST:PORT"),
        (create_config_flag("value", format!("auth_http_addresses = ['{url}']")), "https URL"),
        (create_config_flag("syntax", format!("auth_http_addresses = ['{url}'")), "line 2"),
        (format!("--tls-cert={certificate} --tls-key={single_line_key}"), "not well-formed PEM"),
        (
            format!("--tls-cert={single_line_key} --tls-key={single_line_key}"),
            "not well-formed PEM",
        ),
    ] {
        let nsqd = flags.split(' ').fold(create_nsqd(), |nsqd, flag| nsqd.with_flag(flag));
        assert_logged_without_secret(
            &nsqd.expect_startup_failure(directory.path()),
            expected_error,
        );
    }
}
