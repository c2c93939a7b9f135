//! The NSQ client and the command-line conventions, tested through `nsq_tail`.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Stdio;

use nsq_broker_tests::CertificateAuthority;
use nsq_broker_tests::mock::HttpServer;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use serde_json::json;

use crate::support::*;

const TAIL: &str = "nsq_tail -topic t -channel c";

#[test]
fn tail_finishes_only_printed_messages() {
    let broker = start_broker_with(&["a\x1b[2J", "b", "c"]);
    assert_eq!(
        start_command(&format!("{TAIL} -n 2 -print-topic {}", format_tcp_flag(&broker)))
            .wait_for_output(),
        "t | a\x1b[2J\nt | b\n"
    );
    assert_eq!(drain_channel(&broker, "t"), ["c"]);
}

#[test]
fn tail_escapes_control_characters_on_a_terminal() {
    let broker = start_broker_with(&[b"\x1b]0;x\x07\xc2\x9b\xff\r"]);
    let pty_master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    pty::grantpt(&pty_master).and_then(|()| pty::unlockpt(&pty_master)).unwrap();
    let name = pty::ptsname(&pty_master, []).unwrap();
    let terminal = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY, Mode::empty()).unwrap();
    let line = format!("{TAIL} -n 1 {}", format_tcp_flag(&broker));
    let stdout = terminal.try_clone().unwrap();
    NsqctlProcess::start_with(Path::new(NSQCTL), &line, |command| _ = command.stdout(stdout))
        .assert_exit_code(0);
    let expected = br"\u{1b}]0;x\u{7}\u{9b}\xff\r";
    let mut actual = expected.map(|_| 0);
    fs::File::from(pty_master).read_exact(&mut actual).unwrap();
    assert_eq!(&actual, expected);
}

#[test]
fn tail_exits_cleanly_and_requeues_on_a_closed_pipe() {
    let (broker, (reader, writer)) = (start_broker_with(&["a"]), std::io::pipe().unwrap());
    drop(reader);
    let line = format!("{TAIL} -log-level warn {}", format_tcp_flag(&broker));
    let mut tool = NsqctlProcess::start_with(Path::new(NSQCTL), &line, |command| {
        _ = command.stdout(Stdio::from(writer))
    });
    // Another test's child may hold the pipe for a moment, between its fork and its exec.
    wait_until("the end", || {
        publish(&broker, &["more"]);
        tool.child.try_wait().unwrap().is_some()
    });
    assert_eq!(tool.assert_exit_code(0).read_stderr(), "");
    assert!(broker.count_unfinished("t", "c") > 0);
}

#[test]
fn rdy_rotates_among_brokers_with_max_in_flight_1() {
    let brokers = ["a", "b", "c"].map(|body| start_broker_with(&[body]));
    let addresses = brokers.each_ref().map(format_tcp_flag).join(" ");
    let flags = "-n 3 -max-in-flight 1 -consumer-opt rdy_redistribute_interval,200ms";
    let printed = start_command(&format!("{TAIL} {flags} {addresses}")).wait_for_output();
    assert_eq!(collect_sorted(printed.lines()), ["a", "b", "c"]);
}

#[test]
fn consumer_reconnects_after_a_broker_restart() {
    let mut broker = start_broker_with(&["a"]);
    let port = std::sync::Arc::new(parking_lot::Mutex::new(broker.address("TCP").port()));
    let listed = port.clone();
    let lookupd = HttpServer::start(None, move |_| {
        let node =
            json!({ "broadcast_address": "127.0.0.1", "tcp_port": *listed.lock(), "http_port": 0 });
        (200, json!({ "producers": [node] }).to_string())
    });
    let flags = "-consumer-opt lookupd_poll_interval,50ms -lookupd-http-address";
    let tool = start_command(&format!("{TAIL} {flags} http://{}/lookup", lookupd.address));
    wait_until("the first", || tool.read_stdout() == "a\n");
    broker.restart();
    *port.lock() = broker.address("TCP").port();
    publish(&broker, &["b"]);
    wait_until("the second", || tool.read_stdout().ends_with("b\n"));
    tool.interrupt();
}

#[test]
fn tls_compression_and_auth_work_together() {
    let (authority, directory) = (CertificateAuthority::generate(), tempfile::tempdir().unwrap());
    let file = |name: &str, pem: &str| {
        fs::write(directory.path().join(name), pem).unwrap();
        directory.path().join(name).display().to_string()
    };
    let identity = authority.issue("127.0.0.1");
    let (cert, key) = (file("cert", &identity.certificate), file("key", &identity.key));
    let (ca, untrusted_ca) =
        (file("ca", &authority.pem()), file("other", &CertificateAuthority::generate().pem()));
    let auth = HttpServer::start(None, |request| {
        let rule =
            json!({ "permissions": ["publish", "subscribe"], "topic": ".*", "channels": [".*"] });
        let grant = json!({ "ttl": 3600, "authorizations": [rule] }).to_string();
        (if request.contains("secret=sesame") { 200 } else { 403 }, grant)
    });
    let broker = create_nsqd()
        .with_flag(format!("--tls-cert={cert}"))
        .with_flag(format!("--tls-key={key}"))
        .with_flag(format!("--tls-root-ca-file={ca}"))
        .with_flag("--tls-client-auth-policy=require-verify")
        .with_flag(format!("--auth-http-address={}", auth.address))
        .start();
    let run = |line: &str, flag: &str, extra_options: &str| {
        let options =
            format!("tls_v1 tls_cert,{cert} tls_key,{key} auth_secret,sesame {extra_options}");
        let options: String =
            options.split(' ').map(|option| format!(" -{flag}-opt {option}")).collect();
        start_command(&format!("{line} {}{options}", format_tcp_flag(&broker)))
    };
    for extra_options in
        [format!("snappy tls_root_ca_file,{ca}"), "deflate tls_insecure_skip_verify".into()]
    {
        run("to_nsq -topic t", "producer", &extra_options).write_stdin("hello").assert_exit_code(0);
        assert_eq!(
            run(&format!("{TAIL} -n 1"), "consumer", &extra_options).wait_for_output(),
            "hello\n"
        );
    }
    for (extra_options, cause) in
        [(untrusted_ca, "TLS failed"), (format!("{ca} auth_secret,no"), "E_AUTH_FAILED")]
    {
        let output = run(TAIL, "consumer", &format!("tls_root_ca_file,{extra_options}"))
            .assert_exit_code(1)
            .read_stderr();
        assert!(output.contains(cause), "{output}");
    }
}

#[test]
fn usage_errors_name_their_cause() {
    for (line, cause) in [
        ("nsq_tail -topic t", "--nsqd-tcp-address"),
        ("nsqctl status", "kubeconfig"),
        ("nsqctl -n shop nsq_tail -topic t -n 1 -nsqd-tcp-address :1", "not both"),
        ("nsq_tail -topic a/b", "a name has"),
        ("nsq_tail -topic t -consumer-opt snapy", "snapy: there is no such option"),
        ("nsq_to_http -topic t -get http://%s/", "after the host"),
        ("nsq_to_http -topic t -post http://127.0.0.1/ -mode best", "round-robin"),
        ("nsq_to_file -topic t -gzip -filename-format x", "<REV>"),
        ("kubectl-nsq peek", "kubectl nsq peek"),
    ] {
        let output = start_command(line).assert_exit_code(2).read_stderr();
        assert!(output.contains(cause), "{line}: {output}");
    }
    assert!(start_command("nsq_stat -version").wait_for_output().starts_with("nsq_stat v"));
    assert!(start_command("nsqctl completions bash").wait_for_output().contains("--rotate-size"));
}
