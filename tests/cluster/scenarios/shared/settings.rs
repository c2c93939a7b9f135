//! The settings in `deploy/examples/settings`, with messages from several pods.

use std::time::Duration;

use nsq_broker_tests::{Client, HttpClient, Message};
use nsq_cluster_tests::{
    HUB_SELECTOR, Pod, Scenario, get_busybox_image, get_repository_path, wait_until,
};
use serde_json::{Value, json};

/// One cluster serves every example, since starting it takes longer than running all of them.
struct Examples {
    scenario: Scenario,
    producers: Vec<Pod>,
    admin: HttpClient,
}

#[test]
#[ignore = "needs a cluster"]
fn every_example_behaves_as_documented() {
    let examples = Examples::start();
    examples.check_ordering();
    examples.check_sorting();
    examples.check_dead_letters();
    examples.check_filter();
    examples.check_retention();
    examples.check_deduplication();
    examples.check_limits();
}

fn collect_sorted_texts(messages: &[Message]) -> Vec<String> {
    let mut texts: Vec<_> = messages.iter().map(Message::text).collect();
    texts.sort();
    texts
}

fn get_field(message: &Message, name: &str) -> u64 {
    serde_json::from_slice::<Value>(&message.body).unwrap()[name].as_u64().unwrap()
}

impl Examples {
    fn start() -> Self {
        let scenario = Scenario::new();
        scenario.apply_resource("NsqCluster", "main", "{}");
        scenario.run(&format!(
            "apply -f {}",
            get_repository_path("deploy/examples/settings").display()
        ));
        scenario.wait_until_ready();
        let mut template = scenario.build_producer_template("producer", "");
        template["spec"]["containers"] =
            json!([{ "name": "app", "image": get_busybox_image(), "command": ["sleep", "3600"] }]);
        scenario.deploy(3, template);
        let producers = scenario.wait_for_pods("app=producer", 3);
        let admin = scenario.create_admin_client(scenario.get_service_address("main-lookup", 4161));
        Self { scenario, producers, admin }
    }

    fn try_publish(&self, pod: usize, topic: &str, bodies: &[Value]) -> Result<String, String> {
        let lines: Vec<_> = bodies.iter().map(Value::to_string).collect();
        let url = format!("http://127.0.0.1:4151/mpub?topic={topic}");
        let script = format!("wget -qO- --post-data '{}' {url}", lines.join("\n"));
        self.scenario.try_run(&format!("exec -i {} -- sh -e", self.producers[pod].name), &script)
    }

    fn publish_from_each(&self, topic: &str, bodies: impl Fn(usize) -> Vec<Value>) {
        for pod in 0..self.producers.len() {
            self.try_publish(pod, topic, &bodies(pod)).unwrap();
        }
    }

    fn subscribe(&self, topic: &str, channel: &str) -> Client {
        Client::connect(self.scenario.get_service_address("main", 4150))
            .subscribe(topic, channel, 100)
    }

    fn browse_messages(&self, query: &str) -> Vec<Value> {
        let mut page = self.admin.get(&format!("/messages?{query}")).assert_ok().json();
        serde_json::from_value(page["messages"].take()).unwrap()
    }

    /// Waits until the counter `name` of `topic`, summed over all brokers, satisfies `condition`.
    #[track_caller]
    fn wait_for_total(&self, name: &str, topic: &str, condition: impl Fn(u64) -> bool) {
        let brokers =
            [self.scenario.wait_for_pods(HUB_SELECTOR, 2), self.producers.clone()].concat();
        let label = format!("topic=\"{topic}\"");
        wait_until(name, || {
            let pages: String =
                brokers.iter().map(|pod| pod.create_http_client().get("/metrics").body).collect();
            let lines =
                pages.lines().filter(|line| line.starts_with(name) && line.contains(&label));
            condition(
                lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum(),
            )
        });
    }

    fn check_ordering(&self) {
        let mut consumer = self.subscribe("transfers", "ledger");
        self.publish_from_each("transfers", |pod| {
            (0..20).map(|number| json!({ "account": pod, "number": number })).collect()
        });
        let mut finished = vec![Vec::new(); 3];
        while finished.iter().map(Vec::len).sum::<usize>() < 60 {
            let message = consumer.read_message();
            if message.attempts == 1 && get_field(&message, "number").is_multiple_of(7) {
                consumer.requeue(&message, Duration::from_millis(50));
            } else {
                consumer.finish(&message);
                finished[get_field(&message, "account") as usize]
                    .push(get_field(&message, "number"));
            }
        }
        assert_eq!(finished, vec![Vec::from_iter(0..20); 3]);
    }

    fn check_sorting(&self) {
        // On a slow machine, three kubectl calls may take longer than the example's window.
        self.scenario.patch("channel/readings-timeline", "spec: {ordering: {window: 25s}}");
        self.scenario.wait_for_reason("channel/readings-timeline", "Ready", "Synced");
        let mut consumer = self.subscribe("readings", "timeline");
        let times = [1560262051, 1560262060, 1560262053];
        self.publish_from_each("readings", |pod| vec![json!({ "create_at": times[pod] })]);
        let delivered: Vec<_> =
            consumer.consume(3).iter().map(|message| get_field(message, "create_at")).collect();
        assert_eq!(delivered, [1560262051, 1560262053, 1560262060]);
    }

    fn check_dead_letters(&self) {
        let mut consumer = self.subscribe("emails", "sender");
        self.publish_from_each("emails", |pod| vec![json!({ "to": pod })]);
        let mut failed = Vec::new();
        while failed.len() < 3 {
            let message = consumer.read_message();
            consumer.requeue(&message, Duration::ZERO);
            failed.extend((message.attempts == 3).then_some(message));
        }
        self.wait_for_total("nsq_channel_dead_lettered_total", "emails", |total| total == 3);
        for message in &failed {
            let query =
                format!("topic=emails.sender.dead&key=/to&equals={}", get_field(message, "to"));
            assert_eq!(self.browse_messages(&query)[0]["origin"]["id"], message.id);
        }

        let redrive = "/channel/redrive?topic=emails&channel=sender";
        assert_eq!(self.scenario.create_lookup_client().post(redrive, "").status, 403);
        assert_eq!(self.admin.post(redrive, "").assert_ok().json(), json!({ "redriven": 3 }));
        let redriven = consumer.consume(3);
        assert_eq!(collect_sorted_texts(&redriven), collect_sorted_texts(&failed));
        assert!(redriven.iter().all(|message| message.attempts == 1), "{redriven:?}");
    }

    fn check_filter(&self) {
        let build_signup = |pod, country| json!({ "plan": "paid", "address": { "country": country }, "email": format!("{pod}@shop.eu") });
        self.publish_from_each("signups", |pod| {
            vec![build_signup(pod, "US"), build_signup(pod, "FR")]
        });
        let expected = [0, 1, 2].map(|pod| build_signup(pod, "FR").to_string());
        assert_eq!(collect_sorted_texts(&self.subscribe("signups", "europe").consume(3)), expected);
        self.wait_for_total("nsq_channel_filtered_total", "signups", |total| total == 3);
    }

    fn check_retention(&self) {
        let mut consumer = self.subscribe("clicks", "reports");
        self.publish_from_each("clicks", |pod| vec![json!({ "page": pod })]);
        let first_deliveries = consumer.consume(3);
        self.wait_for_total("nsq_channel_finished_total", "clicks", |total| total >= 3);
        assert_eq!(self.scenario.create_lookup_client().get("/messages?topic=clicks").status, 403);
        assert_eq!(self.browse_messages("topic=clicks").len(), 3);
        self.admin
            .post("/channel/rewind?topic=clicks&channel=reports&to=Beginning", "")
            .assert_ok();
        assert_eq!(
            collect_sorted_texts(&consumer.consume(3)),
            collect_sorted_texts(&first_deliveries)
        );
    }

    fn check_deduplication(&self) {
        let build_payments = || (0..10).map(|id| json!({ "paymentId": id })).collect::<Vec<_>>();
        self.publish_from_each("payments", |_| build_payments());
        self.wait_for_total("nsq_topic_duplicates_total", "payments", |total| total == 20);
        assert_eq!(self.browse_messages("topic=payments&channel=charge").len(), 10);
        let delivered = self.subscribe("payments", "charge").consume(10);
        assert_eq!(
            collect_sorted_texts(&delivered),
            Vec::from_iter(build_payments().iter().map(Value::to_string))
        );
    }

    fn check_limits(&self) {
        self.scenario.patch("topic/jobs", "spec: {acks: Local, limits: {maxSize: 4Ki}}");
        self.scenario.patch("topic/positions", "spec: {limits: {maxAge: 1s}}");
        self.scenario.wait_for_reason("topic/jobs", "Ready", "Synced");
        self.publish_from_each("positions", |pod| vec![json!({ "car": pod })]);
        self.wait_for_total("nsq_channel_dropped_total", "positions", |total| total == 3);

        // Limits apply per broker, so each hub and sidecar may accept one of these messages.
        let job = [json!({ "padding": "x".repeat(5000) })];
        let mut accepted_count = 0;
        for pod in 0..self.producers.len() {
            wait_until("the sidecar rejects the publish", || {
                let result = self.try_publish(pod, "jobs", &job);
                accepted_count += usize::from(result.is_ok());
                result.is_err_and(|error| error.contains("503"))
            });
        }
        self.subscribe("jobs", "workers").consume(accepted_count);
        wait_until("the sidecar accepts publishes again", || {
            self.try_publish(0, "jobs", &job).is_ok()
        });
    }
}

#[test]
#[ignore = "needs a cluster"]
fn invalid_setting_is_rejected_on_apply() {
    let scenario = Scenario::new();
    for (kind, setting, expected_error) in [
        ("Topic", "retention: {}", "set maxAge, maxSize or both"),
        ("Topic", "retention: {maxAge: 7days}", "did you mean 7d?"),
        ("Topic", "limits: {maxSize: 5m}", "spec.limits.maxSize"),
        ("Topic", "limits: {maxSize: 0}", "spec.limits.maxSize"),
        ("Topic", "limits: {maxSize: 1Gi, whenFull: Drop}", "\"DropOldest\""),
        ("Topic", "deduplicate: {key: /id}", "spec.deduplicate.window: Required"),
        ("Topic", "deduplicate: {key: customer.id, window: 1m}", "mean /customer/id?"),
        ("Topic", "homeHub: -1", "spec.homeHub"),
        ("Channel", "ordering: {key: /a, sortBy: /b, window: 1s}", "key or sortBy, not both"),
        ("Channel", "ordering: {sortBy: /b}", "sortBy and window go together"),
        ("Channel", "deadLetter: {maxAttempts: 0}", "spec.deadLetter.maxAttempts"),
        ("Channel", "filter: [{key: /a}]", "set exactly one of"),
        ("Channel", "filter: [{matches: '(a'}]", "must be a regular expression"),
        ("Channel", "startFrom: yesterday", "spec.startFrom"),
    ] {
        let parent = if kind == "Topic" { "cluster: main" } else { "topic: orders" };
        let manifest = Scenario::build_manifest(kind, "new", &format!("{{{parent}, {setting}}}"));
        let rejection = scenario.try_run("apply -f -", &manifest).expect_err(setting);
        assert!(rejection.contains(expected_error), "{setting}: {rejection}");
    }
    // This expression matches the empty string, against which the validation rule tests each one.
    scenario.apply_resource("Channel", "any", "{topic: orders, filter: [{matches: 'a*'}]}");
}

#[test]
#[ignore = "needs a cluster"]
fn cluster_depth_excludes_retained_and_deduplicated_messages() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.patch(
        "topic/orders",
        "spec: {retention: {maxAge: 1h}, deduplicate: {key: /id, window: 1h}}",
    );
    scenario.wait_for_reason("topic/orders", "Ready", "Synced");
    scenario.run_job("job", "--count 100 --json");
    scenario.wait_for_field("nsqcluster/main", "/status/depth", 100);
    let consumer = scenario.start_consumer("billing", "");
    consumer.wait_for_all(&scenario.verifier);
    scenario.wait_for_field("nsqcluster/main", "/status/depth", 0);
}
