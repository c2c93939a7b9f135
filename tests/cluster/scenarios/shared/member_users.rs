//! Users who have only a built-in role in their team's namespace use `kubectl nsq`.

use nsq_broker_tests::mock::HttpServer;
use nsq_broker_tests::{HttpClient, NsqctlProcess};
use nsq_cluster_tests::{
    DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, Scenario, wait_for, wait_until,
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::nsqctl::start_nsqctl;

/// A user, whom the test's kubeconfig impersonates.
pub(super) struct User {
    kubeconfig: NamedTempFile,
    namespace: String,
}

impl User {
    /// Creates the user `name`, who has the ClusterRole `role` in the namespace of `team`.
    pub(super) fn create(team: &Kubectl, name: &str, role: &str) -> Self {
        team.run(&format!("create rolebinding {name} --clusterrole={role} --user={name}"));
        let config = team.run("config view --minify --flatten -o json");
        let mut config: Value = serde_json::from_str(&config).unwrap();
        config["users"][0]["user"]["as"] = json!(name);
        let kubeconfig = NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, config.to_string()).unwrap();
        Self { kubeconfig, namespace: team.namespace.clone() }
    }

    fn start_in(&self, namespace: &str, line: &str) -> NsqctlProcess {
        let path = self.kubeconfig.path().display();
        start_nsqctl(&format!("kubectl-nsq {line} -n {namespace} --kubeconfig {path}"))
    }

    pub(super) fn start(&self, line: &str) -> NsqctlProcess {
        self.start_in(&self.namespace, line)
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.start(line).wait_for_output()
    }

    #[track_caller]
    fn assert_denied(&self, line: &str, expected: &str) {
        let mut process = self.start(line);
        if line.starts_with("publish") {
            process = process.write_stdin("forged\n");
        }
        let process = process.assert_exit_code(1);
        let output = process.read_stdout() + &process.read_stderr();
        assert!(output.contains(expected), "{line}: {output}");
    }

    /// Returns each channel that `status` shows, as `TOPIC/CHANNEL`, with its depth.
    fn fetch_depths(&self) -> Value {
        let status: Value = serde_json::from_str(&self.run("status -o json")).unwrap();
        let topics = status["topics"].as_object().unwrap().iter();
        let channels = topics.flat_map(|(topic, stats)| {
            let channels = stats["channels"].as_object().unwrap().iter();
            channels.map(move |(name, stats)| (format!("{topic}/{name}"), stats["depth"].clone()))
        });
        Value::Object(channels.collect())
    }

    #[track_caller]
    fn wait_for_depths(&self, expected: Value) {
        wait_for(|| {
            let depths = self.fetch_depths();
            (depths == expected).then_some(()).ok_or(depths.to_string())
        });
    }
}

/// Waits until `team` has exactly one Event with `reason`, and checks its object and its note.
#[track_caller]
fn assert_event(team: &Kubectl, reason: &str, object_name: &str, note: &str) {
    let event =
        wait_for(|| match &team.list(&format!("events --field-selector reason={reason}"))[..] {
            [event] => Ok(event.clone()),
            events => Err(format!("{reason}: {events:?}")),
        });
    assert_eq!(event["involvedObject"]["name"], object_name, "{event}");
    assert!(event["message"].as_str().unwrap().contains(note), "{event}");
}

#[test]
#[ignore = "needs a cluster"]
fn role_in_a_member_namespace_allows_only_its_own_topics() {
    let scenario = Scenario::new();
    let (shop, finance) = (scenario.add_namespace(), scenario.add_namespace());
    let (shop_name, finance_name) = (&shop.namespace, &finance.namespace);
    scenario
        .start_cluster(&format!("{{members: {{namespaces: [{shop_name}, {finance_name}]}}}}"), &[]);
    let cluster = format!("cluster: main, clusterNamespace: {}", scenario.namespace);
    let access = format!("{{consumers: [{{}}, {{namespace: {finance_name}}}]}}");
    let declare = |team: &Kubectl, kind, name, spec: String| {
        team.apply(&Scenario::build_manifest(kind, name, &format!("{{{spec}}}")));
    };
    declare(
        &shop,
        "Topic",
        "sales",
        format!("{cluster}, access: {access}, retention: {{maxAge: 1h}}"),
    );
    declare(
        &shop,
        "Channel",
        "sales-mail",
        "topic: sales, channelName: mail, deadLetter: {maxAttempts: 1}".into(),
    );
    declare(&finance, "Topic", "ledger", cluster);
    declare(&finance, "Channel", "books", "topic: ledger".into());
    declare(&finance, "Channel", "audit", format!("topic: sales, topicNamespace: {shop_name}"));
    let (admin, editor) = (User::create(&shop, "ann", "admin"), User::create(&shop, "eve", "edit"));
    let (viewer, auditor) =
        (User::create(&shop, "vic", "view"), User::create(&finance, "fay", "edit"));
    [&shop, &finance].into_iter().for_each(|team| team.wait("nsq --all", "condition=Ready"));

    editor.start("publish --topic sales").write_stdin("a\nb\n").assert_exit_code(0);
    viewer.wait_for_depths(json!({ "sales/mail": 2 }));
    auditor.wait_for_depths(json!({ "sales/audit": 2, "ledger/books": 0 }));
    wait_until("discovery has the hubs' reports", || {
        viewer.run("status").contains("NoConsumer: the channel sales/mail")
    });
    let report = viewer.start("doctor").assert_exit_code(5).read_stdout();
    assert!(
        report.starts_with("NoConsumer: the channel sales/mail")
            && report.matches("Fix:").count() == 1,
        "{report}"
    );
    for line in ["peek sales mail --bodies", "tail --topic sales --channel mail --count 2"] {
        // The messages may be in different shards.
        let output = admin.run(line);
        assert!(["a\nb\n", "b\na\n"].contains(&&*output), "{line}: {output}");
    }
    viewer.wait_for_depths(json!({ "sales/mail": 0 }));
    editor.run("rewind sales mail --to Beginning --yes");
    viewer.wait_for_depths(json!({ "sales/mail": 2 }));
    let server = HttpServer::start(None, |_| (500, String::new()));
    let consumer = editor
        .start(&format!("to-http --topic sales --channel mail --post http://{}/", server.address));
    wait_until("both messages are dead letters", || {
        let status: Value = serde_json::from_str(&viewer.run("status -o json")).unwrap();
        status["topics"]["sales.mail.dead"]["depth"] == 2
    });
    consumer.interrupt();
    assert_eq!(editor.run("peek sales.mail.dead --bodies").lines().count(), 2);
    assert!(editor.run("redrive sales mail").starts_with("returned 2 dead letters"));
    admin.run("pause sales mail");
    auditor.run("empty sales audit --yes");
    assert!(editor.run("can-i empty sales mail").starts_with("yes: the user \"eve\""));
    viewer.run(&format!("can-i subscribe sales audit --service-account {finance_name}/default"));

    let list_commands = |topic, channel| {
        [
            format!("publish --topic {topic}"),
            format!("tail --topic {topic} --channel {channel}"),
            format!("peek {topic} {channel}"),
            format!("redrive {topic} {channel}"),
            format!("rewind {topic} {channel} --to Beginning --yes"),
            format!("pause {topic} {channel}"),
            format!("empty {topic} {channel} --yes"),
            format!("can-i pause {topic} {channel}"),
        ]
    };
    for line in list_commands("sales", "mail") {
        viewer.assert_denied(&line, "the user \"vic\" may not create accesstickets");
    }
    for line in list_commands("ledger", "books") {
        admin.assert_denied(&line, &format!("of the namespace {shop_name} may not"));
    }
    viewer.assert_denied("status ledger", "may not administer the topic ledger");
    admin.assert_denied(
        "pause sales audit",
        &format!("its Channel is in the namespace {finance_name}"),
    );
    auditor.assert_denied("pause sales", "may not administer the topic sales");
    admin.assert_denied("pause orders", "may not administer the topic orders");
    admin.assert_denied("bench", "only the administrators of NsqCluster");
    for namespace in [finance_name, &scenario.namespace] {
        let stderr = admin.start_in(namespace, "status").assert_exit_code(1).read_stderr();
        assert!(stderr.contains("forbidden"), "{stderr}");
    }
    auditor.wait_for_depths(json!({ "sales/audit": 0, "ledger/books": 0 }));
    assert!(!shop.exists("accesstickets"));

    // A ticket cannot name another user, and the proxy reaches only the gateway.
    let ticket = Scenario::build_manifest("AccessTicket", "forged", "{user: ann}");
    assert!(
        shop.try_run("create --as=eve -f -", &ticket).unwrap_err().contains("spec.user must be")
    );
    let services = format!("/api/v1/namespaces/{}/services", scenario.namespace);
    for (path, expected) in [
        ("main-lookup:4161/proxy/ping", "cannot get resource \"services/proxy\""),
        ("https:main-lookup:4162/proxy/messages?topic=sales", "NotFound"),
        ("https:main-lookup:4162/proxy/tunnel", "BadRequest"),
    ] {
        let error = shop.try_run(&format!("get --as=eve --raw {services}/{path}"), "").unwrap_err();
        assert!(error.contains(expected), "{path}: {error}");
    }

    // The cluster's administrators act at a hub, in the UI, and through a forwarded port.
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 2).remove(0);
    scenario
        .create_admin_client(hub.address(4151))
        .post("/topic/empty?topic=sales", "")
        .assert_ok();
    let ui = scenario.port_forward(&scenario.wait_for_pods(DISCOVERY_SELECTOR, 2)[0], 4171);
    HttpClient::new(ui.address).post("/api/change?action=pause&topic=ledger", "").assert_ok();
    start_nsqctl(&format!("kubectl-nsq -n {} unpause sales mail", scenario.namespace))
        .assert_exit_code(0);

    assert_event(&shop, "Rewound", "sales-mail", "the user \"eve\"");
    assert_event(&shop, "Redriven", "sales-mail", "the user \"eve\"");
    assert_event(&shop, "Paused", "sales-mail", "the user \"ann\"");
    assert_event(&finance, "Emptied", "audit", "the user \"fay\"");
    assert_event(&finance, "Paused", "ledger", "ran pause on the topic ledger, in the admin UI");
    assert_event(&shop, "Unpaused", "sales-mail", "on loopback (self-reported as");
    assert_event(&shop, "Emptied", "sales", "ran empty on the topic sales, at main-hub-0");

    // Retained topics and channels stay with their owners.
    finance.run("delete topics.kube-nsq.dev,channels.kube-nsq.dev --all");
    wait_until("the channel is orphaned", || {
        let status: Value = serde_json::from_str(&auditor.run("status -o json")).unwrap();
        status["topics"]["ledger"]["channels"]["books"]["orphaned"] == true
    });
    admin.assert_denied("delete ledger --yes", "may not administer the topic ledger");
    auditor.run("unpause ledger");
    assert_event(&finance, "Unpaused", "main", "the user \"fay\"");
    auditor.run("delete ledger --yes");

    shop.run("delete rolebinding eve");
    wait_until("the RoleBinding's deletion takes effect", || {
        shop.try_run("auth can-i --as=eve list services", "").is_err()
    });
    editor.assert_denied("pause sales", "forbidden");
}
