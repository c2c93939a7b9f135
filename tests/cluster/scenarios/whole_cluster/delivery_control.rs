//! The features of `docs/delivery.md`, with three sidecars. All of them share one failover.

mod delay;
mod flow_limits;
mod messages;
mod priority;
mod retry;

use nsq_broker_tests::Client;
use nsq_cluster_tests::{CleanupGuard, HUB_SELECTOR, Pod, Scenario, get_busybox_image};
use serde_json::json;

/// The part of a feature's test that runs after the failover.
type AfterFailover<'a> = Box<dyn FnOnce() + 'a>;

/// Declares a feature's topics, and runs the part of its test that precedes the failover.
type BeforeFailover = for<'a> fn(&'a Fixture) -> AfterFailover<'a>;

/// Both parts run in this order. A connection that is idle for 60 s is closed, so each part opens
/// its own.
const FEATURES: &[(&str, BeforeFailover)] = &[
    ("priority", priority::start),
    ("rateLimit", flow_limits::start_rate_limit),
    ("maxInFlight", flow_limits::start_max_in_flight),
    ("retry", retry::start),
    ("single messages", messages::start),
    ("delay", delay::start),
];

#[test]
#[ignore = "needs a cluster"]
fn long_delivery_settings_hold_across_sidecars_and_a_failover() {
    let fixture = Fixture::start();
    let mut continuations = Vec::new();
    for (name, start) in FEATURES {
        println!("{name}: before the failover");
        continuations.push((name, start(&fixture)));
    }

    let Fixture { scenario, hubs, .. } = &fixture;
    scenario.send_signal(&hubs[0], "STOP");
    let _resume_guard = CleanupGuard(|| scenario.send_signal(&hubs[0], "CONT"));
    scenario.wait_for_failover(0);
    for (name, continuation) in continuations {
        println!("{name}: after the failover");
        continuation();
    }
}

/// A cluster of two hubs, of which the failover freezes hub 0, and three pods with sidecars.
struct Fixture {
    scenario: Scenario,
    hubs: Vec<Pod>,
    sidecars: Vec<Pod>,
}

impl Fixture {
    fn start() -> Self {
        let scenario = Scenario::exclusive().start("{}", &[]);
        let mut template = scenario.build_producer_template("producer", "");
        template["spec"]["containers"] =
            json!([{ "name": "app", "image": get_busybox_image(), "command": ["sleep", "3600"] }]);
        scenario.deploy(3, template);
        let sidecars = scenario.wait_for_pods("app=producer", 3);
        let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
        scenario.wait_until_in_sync();
        Self { scenario, hubs, sidecars }
    }

    /// Declares `topic` and its channel `work`, whose `settings` are the fields of a YAML flow
    /// mapping. If they require a home, it is shard 0.
    fn declare_channel(&self, topic: &str, settings: &str) {
        self.scenario.apply_resource("Topic", topic, "{cluster: main, homeHub: 0}");
        let spec = format!("{{topic: {topic}, channelName: work, {settings}}}");
        self.scenario.apply_resource("Channel", &format!("{topic}-work"), &spec);
        self.scenario.wait_until_ready();
    }

    /// Publishes `bodies`, which must contain no `'` or newline, from the pod `sidecar_index`.
    /// `query` is that of `/mpub`, such as `topic=orders`.
    #[track_caller]
    fn publish(&self, sidecar_index: usize, query: &str, bodies: &[String]) {
        let url = format!("http://127.0.0.1:4151/mpub?{query}");
        let script = format!("wget -qO- --post-data '{}' '{url}'", bodies.join("\n"));
        let command = format!("exec -i {} -- sh -e", self.sidecars[sidecar_index].name);
        self.scenario.run_with_input(&command, &script);
    }

    /// Subscribes to the channel `work` of `topic` at the sidecar `sidecar_index`.
    #[track_caller]
    fn subscribe(&self, sidecar_index: usize, topic: &str, ready_count: u32) -> Client {
        let address = self.sidecars[sidecar_index].address(4150);
        Client::connect(address).subscribe(topic, "work", ready_count)
    }
}
