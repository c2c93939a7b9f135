//! Runs `nsqctl` on this machine, with pod addresses and through forwarded ports.

use std::path::Path;

use nsq_broker_tests::NsqctlProcess;
use nsq_broker_tests::mock::HttpServer;
use nsq_cluster_tests::{HUB_SELECTOR, Pod, Scenario, wait_for, wait_until};
use serde_json::{Value, json};

pub(super) fn start_nsqctl(line: &str) -> NsqctlProcess {
    let read_env_var = |name| std::env::var(name).expect("see tests/cluster/README.md");
    NsqctlProcess::start_with(Path::new(&read_env_var("NSQ_TEST_NSQCTL")), line, |command| {
        command.env("KUBECONFIG", read_env_var("NSQ_TEST_KUBECONFIG"));
    })
}

pub(super) fn start_kubectl_plugin(scenario: &Scenario, line: &str) -> NsqctlProcess {
    start_nsqctl(&format!("kubectl-nsq -n {} {line}", scenario.namespace))
}

fn count_ready_clients(hub: &Pod, channel: &str) -> usize {
    let clients = hub.get_channel_stats(channel)["clients"].take();
    clients.as_array().into_iter().flatten().filter(|client| client["ready_count"] != 0).count()
}

fn wait_for_diagnostics(scenario: &Scenario, codes: &[&str]) {
    wait_for(|| {
        let report =
            start_kubectl_plugin(scenario, "doctor -o json").assert_exit_code(5).read_stdout();
        let has_all = codes.iter().all(|code| report.contains(&format!(r#""code":"{code}""#)));
        has_all.then_some(()).ok_or(report)
    });
}

#[test]
#[ignore = "needs a cluster"]
fn go_nsq_utilities_work_with_their_original_command_lines() {
    let scenario = Scenario::new().start("{}", &[]);
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let lookup =
        format!("--lookupd-http-address={}", scenario.get_service_address("main-lookup", 4161));
    let wait_for_subscribers = |channel: &str, count| {
        wait_until("the consumers are ready", || {
            hubs.iter().all(|hub| count_ready_clients(hub, channel) == count)
        });
    };
    let publish = |lines| {
        let address = scenario.get_service_address("main", 4150);
        start_nsqctl(&format!("to_nsq -topic orders -nsqd-tcp-address {address}"))
            .write_stdin(lines)
            .wait_for_output()
    };

    publish("0\n");
    let archivers = ["a", "b", "c"].map(|channel| {
        let flags = format!("--topic=orders --channel={channel} --output-dir=out {lookup}");
        let process = start_nsqctl(&format!("nsq_to_file {flags}"));
        wait_for_subscribers(channel, 1);
        process
    });
    publish("1\n2\n3\n");
    wait_until("every archive has the last message", || {
        archivers.iter().all(|archiver| archiver.read_lines("out").contains(&"3".into()))
    });
    let written = archivers.map(|process| process.interrupt().read_lines("out").concat());
    assert_eq!(written, ["0123", "123", "123"]);

    let servers = [(); 3].map(|()| HttpServer::start(None, |_| (200, String::new())));
    let _forwarders = servers.each_ref().map(|server| {
        start_nsqctl(&format!(
            "nsq_to_http --topic=orders --post=http://{}/ {lookup}",
            server.address
        ))
    });
    wait_for_subscribers("nsq_to_http", 3);
    let count_requests = || servers.each_ref().map(|server| server.requests().len());
    for number in 1..=6 {
        scenario.verifier.publish(hubs[0].address(4150), &format!("shop-{number}"), 1);
        wait_until("the message is posted", || count_requests().iter().sum::<usize>() == number);
    }
    assert_eq!(count_requests(), [2, 2, 2]);
}

#[test]
#[ignore = "needs a cluster"]
fn long_forwarded_ports_reach_the_whole_cluster() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    let run = |line: &str| start_kubectl_plugin(&scenario, line);
    let get_status =
        || serde_json::from_str::<Value>(&run("status -o json").wait_for_output()).unwrap();
    let get_depth = || get_status()["topics"]["orders"]["channels"]["billing"]["depth"].take();

    let mut pod = scenario.build_producer_template("idle", "");
    pod["spec"]["containers"][0] = json!({ "name": "app", "image": nsq_cluster_tests::get_busybox_image(), "command": ["sleep", "600"] });
    pod["spec"]["terminationGracePeriodSeconds"] = json!(5);
    scenario.deploy(1, pod);
    let pod = scenario.wait_for_pods("app=idle", 1).remove(0);
    scenario.exec_script(&pod.name, "wget -qO- --post-data=a '127.0.0.1:4151/pub?topic=orders'");
    run("publish --topic orders").write_stdin("b\nc\n").assert_exit_code(0);
    wait_until("the depth is 3", || get_depth() == 3);
    assert_eq!(get_status()["brokers"].as_array().unwrap().len(), 3);

    wait_until("peek prints 3 messages", || {
        run("peek orders billing --bodies").wait_for_output().lines().count() == 3
    });
    let stdout = run("tail --topic orders --channel billing --count 3").wait_for_output();
    assert!(["a\n", "b\n", "c\n"].iter().all(|line| stdout.contains(line)), "{stdout}");
    run("publish --topic orders").write_stdin("d").assert_exit_code(0);
    let stderr = run("empty orders billing --yes").assert_exit_code(0).read_stderr();
    assert!(stderr.contains("discards 1 message."), "{stderr}");
    wait_until("the channel is empty", || get_depth() == 0);
    assert!(
        run("delete orders billing --yes").assert_exit_code(1).read_stderr().contains("resource")
    );
    run("bench --duration 200ms").assert_exit_code(0);

    let mut job = scenario.build_producer_template("link", "");
    let image =
        &scenario.wait_for_pods(HUB_SELECTOR, 2)[0].object["spec"]["containers"][0]["image"];
    let line = "nsq_stat -topic orders -channel billing -count 1 -nsqd-http-address main:4151";
    let command: Vec<_> = line.split(' ').collect();
    job["spec"]["containers"][0] = json!({ "name": "app", "image": image, "command": command });
    scenario.start_job(job);
    scenario.finish_job("link");

    scenario
        .run(&format!("run late --image={} -- sleep 600", nsq_cluster_tests::get_busybox_image()));
    scenario.run("label pod/late kube-nsq.dev/cluster=main");
    wait_for_diagnostics(&scenario, &["NoSidecar", "NoConsumer"]);
}

#[test]
#[ignore = "needs a cluster"]
fn doctor_reports_an_unbound_volume() {
    let scenario = Scenario::new();
    start_kubectl_plugin(&scenario, "doctor").assert_exit_code(3);
    let spec =
        "{hubs: {replicas: 1, storage: {storageClassName: absent}}, discovery: {replicas: 1}}";
    scenario.apply_resource("NsqCluster", "main", spec);
    wait_for_diagnostics(&scenario, &["VolumeUnbound", "NoHub"]);
}
