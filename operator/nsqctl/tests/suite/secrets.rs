//! Secrets appear neither in trace-level logs nor in usage errors.

use nsq_broker_tests::mock::HttpServer;

use crate::support::*;

#[track_caller]
fn assert_reports_without_secret(tool: &NsqctlProcess, cause: &str) {
    let output = tool.read_stdout() + &tool.read_stderr();
    assert!(output.contains(cause) && !output.contains("hush"), "{output}");
}

#[test]
fn logs_omit_secrets_in_urls_and_headers() {
    let (broker, server) =
        (start_broker_with(&["x"]), HttpServer::start(None, |_| (500, String::new())));
    let url = format!("http://nsq:hush@{}", server.address);
    let to = format!("-post {url}/?key=hush -header X-Key:hush -consumer-opt auth_secret,hush");
    let tool = start_command(&format!(
        "nsq_to_http -log-level trace -topic t -channel c {to} {}",
        format_tcp_flag(&broker)
    ));
    wait_until("a failure", || tool.read_stderr().contains("500"));
    assert_reports_without_secret(&tool.interrupt(), "500");

    for flag in ["nsqd-http-address", "lookupd-http-address"] {
        for command in ["status", "doctor", "peek t", "pause t"] {
            let mut tool =
                start_command(&format!("nsqctl --log-level trace {command} --{flag} {url}"));
            assert!(!tool.child.wait().unwrap().success());
            assert_reports_without_secret(&tool, &server.address.to_string());
        }
    }
}

#[test]
fn usage_errors_omit_secrets() {
    for (flags, cause) in [
        ("-post ftp://nsq:hush@shop.test/?key=hush", "'ftp://shop.test/'"),
        ("-get http://nsq:hush@shop.test/", "needs %s"),
        ("-post http://127.0.0.1:1 -nsqd-tcp-address nsq:hush@127.0.0.1:1", "HOST:PORT"),
        ("-post http://127.0.0.1:1 -consumer-opt auth_secret:hush", "auth_secret,VALUE"),
        ("-post http://127.0.0.1:1 -header hush", "Name: value"),
    ] {
        assert_reports_without_secret(
            &start_command(&format!("nsq_to_http -topic t {flags}")).assert_exit_code(2),
            cause,
        );
    }
}
