//! The recipe of `docs/migrating.md`: a broker on this machine is drained through the kubeconfig.

use std::path::Path;

use nsq_broker_tests::{Broker, NsqctlProcess, Nsqd};
use nsq_cluster_tests::{Scenario, read_env_var};

use super::member_users::User;
use super::nsqctl::start_nsqctl;

/// Starts the nsqd at `GO_NSQD`, or else ours. Its channel `topic/billing` has the messages `a` and
/// `b`, and `topic/audit` only `b`.
fn start_source(topic: &str) -> Broker {
    let own_path = || Path::new(&read_env_var("NSQ_TEST_NSQCTL")).with_file_name("nsqd").into();
    let source = Nsqd::new(std::env::var_os("GO_NSQD").unwrap_or_else(own_path)).start();
    for (channel, body) in [("billing", "a"), ("audit", "b")] {
        source.create_channel(topic, channel);
        source.connect().publish(topic, body);
        nsq_broker_tests::wait_until("the fan-out", || {
            source.count_unfinished(topic, channel) == 1
        });
    }
    source
}

#[track_caller]
fn assert_backlogs(start: impl Fn(&str) -> NsqctlProcess, topic: &str, expected: [&str; 2]) {
    let backlogs = ["billing", "audit"].map(|channel| {
        let output = start(&format!("peek {topic} {channel} --bodies")).wait_for_output();
        let mut bodies = Vec::from_iter(output.lines());
        bodies.sort();
        bodies.concat()
    });
    assert_eq!(backlogs, expected);
}

#[test]
#[ignore = "needs a cluster"]
fn administrator_and_team_drain_and_relay_through_the_kubeconfig() {
    let scenario = Scenario::new();
    let shop = scenario.add_namespace();
    scenario.start_cluster(&format!("{{members: {{namespaces: [{}]}}}}", shop.namespace), &[]);
    let start = |line: &str| start_nsqctl(&format!("kubectl-nsq -n {} {line}", scenario.namespace));

    let source = start_source("orders");
    let output = start(&format!("drain --from {}", source.address("HTTP"))).wait_for_output();
    assert!(output.contains("moved 3 messages to NsqCluster"), "{output}");
    assert_backlogs(start, "orders", ["ab", "b"]);

    source.connect().publish("orders", "c");
    let flags = format!("--channel audit --nsqd-tcp-address {}", source.address("TCP"));
    let relay = start(&format!("relay --topic orders {flags}"));
    nsq_cluster_tests::wait_until("the message is relayed", || {
        source.fetch_channel_stats("orders", "audit")["message_count"] == 2
            && source.count_unfinished("orders", "audit") == 0
    });
    relay.interrupt();
    assert_backlogs(start, "orders", ["abc", "bc"]);

    // A team's ordered channel gives its topic a home, which is not the first hub.
    let (source, editor) = (start_source("sales"), User::create(&shop, "mia", "edit"));
    let cluster = format!("cluster: main, clusterNamespace: {}", scenario.namespace);
    shop.apply(&Scenario::build_manifest("Topic", "sales", &format!("{{{cluster}, homeHub: 1}}")));
    shop.apply(&Scenario::build_manifest("Channel", "billing", "{topic: sales, ordering: {}}"));
    shop.wait("nsq --all", "condition=Ready");
    let line = format!("drain --from {}", source.address("HTTP"));
    let stderr = editor.start(&line).assert_exit_code(3).read_stderr();
    assert!(stderr.contains("declare the channel sales/audit first"), "{stderr}");
    shop.apply(&Scenario::build_manifest("Channel", "audit", "{topic: sales}"));
    shop.wait("nsq --all", "condition=Ready");
    editor.start(&line).assert_exit_code(0);
    assert_backlogs(|line| editor.start(line), "sales", ["ab", "b"]);
}
