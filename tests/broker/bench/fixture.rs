//! The brokers of one run, and the connections to them.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use nsq_broker_tests::{Broker, CertificateAuthority, Client, Cluster, Nsqd, find_unused_address};
use nsq_catalog::DeclaredTopic;
use nsq_load::{
    Generator, Nsq, Setting, format_channel_name, format_topic_name, into_plain_socket,
};
use nsq_settings::TopicSettings;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::runtime::{Builder, Runtime};

use crate::load::{ConsumerLocation, Load, LoadKind, STATS_PATH, Setup, StreamLayer};
use crate::server::Server;
use crate::stub;

/// Runs the tasks that encrypt and compress on behalf of the generator.
static PROXY_RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// The running brokers of one benchmark run.
pub struct Fixture {
    load: Load,
    server: Server,
    /// The brokers other than hubs.
    brokers: Vec<Broker>,
    cluster: Option<Cluster>,
    _files: TempDir,
}

impl Fixture {
    /// Starts the brokers that the setup of `load` requires.
    pub fn start(nsqd: Nsqd, server: Server, load: Load) -> Self {
        let files = tempfile::tempdir().unwrap();
        let nsqd = build_flags(server, &load, files.path()).into_iter().fold(nsqd, Nsqd::with_flag);
        let (brokers, cluster) = match load.setup {
            Setup::Plain | Setup::Layer(_) => {
                (vec![nsqd.start_with_data(|data| write_metadata_file(&load, data))], None)
            }
            Setup::Sidecar { hubs, .. } if server == Server::Floor => {
                (stub::start_replicated_floor(nsqd, &load, hubs), None)
            }
            Setup::Sidecar { hubs, consumers } => {
                let cluster = start_cluster(nsqd, &load, hubs);
                let sidecars = (0..=usize::from(consumers == ConsumerLocation::OtherSidecar))
                    .map(|index| cluster.start_linked_sidecar(&format!("sidecar-{index}")));
                (sidecars.collect(), Some(cluster))
            }
            Setup::Hub { hubs, .. } => (Vec::new(), Some(start_cluster(nsqd, &load, hubs))),
        };
        Self { load, server, brokers, cluster, _files: files }
    }

    /// Returns every broker, starting with the producers' and ending with the hubs.
    pub fn list_brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.iter().chain(self.cluster.iter().flat_map(|cluster| &cluster.hubs))
    }

    /// Returns the hubs and their discovery. Panics if the setup has none.
    pub fn cluster_mut(&mut self) -> &mut Cluster {
        self.cluster.as_mut().expect("the load's setup has hubs")
    }

    /// Returns the load being run.
    pub fn load(&self) -> &Load {
        &self.load
    }

    /// Returns the kind of server under test.
    pub fn server(&self) -> Server {
        self.server
    }

    /// Returns the broker that producers connect to.
    pub fn broker(&self) -> &Broker {
        self.list_brokers().next().expect("every setup has a broker")
    }

    /// Returns the broker that producers connect to, for restarting it.
    pub fn broker_mut(&mut self) -> &mut Broker {
        &mut self.brokers[0]
    }

    /// Returns the brokers' process ids.
    pub fn pids(&self) -> Vec<u32> {
        self.list_brokers().map(|broker| broker.pid().as_raw_pid() as u32).collect()
    }

    /// Returns a generator with its producers connected, and no consumers.
    pub fn create_generator(&self) -> Generator {
        let (broker, workload) = (self.broker(), self.load.workload);
        let address = broker.address(if workload.method.is_http() { "HTTP" } else { "TCP" });
        let open = || match self.create_layered_client() {
            Some(client) => PROXY_RUNTIME.block_on(async {
                Ok(into_plain_socket(client.connect(&address.to_string()).await?.stream)?)
            }),
            None if workload.method.is_http() => {
                Ok(Client::connect_without_magic(address).into_socket())
            }
            None => Ok(Client::connect(address).into_socket()),
        };
        let mut generator = Generator::new(Nsq, workload).unwrap();
        (0..self.load.topics)
            .for_each(|index| generator.add_topic(&format_topic_name(index), open).unwrap());
        generator
    }

    /// Connects every consumer of the load, and adds it to `generator`.
    pub fn add_consumers(&self, generator: &mut Generator) {
        for topic in 0..self.load.topics {
            for channel in 0..self.load.workload.channels {
                for _ in 0..self.load.consumers {
                    let socket = self.subscribe(topic, channel, self.load.ready);
                    generator.add_consumer(topic, channel, socket).unwrap();
                }
            }
        }
    }

    /// Returns a socket that is subscribed to the given topic and channel indexes, at RDY `ready`.
    pub fn subscribe(&self, topic: usize, channel: usize, ready: u32) -> TcpStream {
        let (topic, channel) = (format_topic_name(topic), format_channel_name(channel));
        let is_remote = matches!(
            self.load.setup,
            Setup::Sidecar {
                consumers: ConsumerLocation::OtherSidecar | ConsumerLocation::Hub,
                ..
            }
        );
        let address = self.list_brokers().nth(is_remote.into()).unwrap().address("TCP");
        let Some(client) = self.create_layered_client() else {
            return Client::connect(address).subscribe(&topic, &channel, ready).into_socket();
        };
        let subscribing = async {
            let mut stream = client.subscribe(&address.to_string(), &topic, &channel).await?.stream;
            stream.write_all(format!("RDY {ready}\n").as_bytes()).await?;
            stream.flush().await?;
            anyhow::Ok(into_plain_socket(stream)?)
        };
        PROXY_RUNTIME.block_on(subscribing).unwrap()
    }

    fn create_layered_client(&self) -> Option<nsq_client::Client> {
        let Setup::Layer(layer) = self.load.setup else { return None };
        let mut config = nsq_client::Config::default();
        [layer.option_name(), "tls_insecure_skip_verify"]
            .iter()
            .for_each(|name| config.set(name).unwrap());
        Some(nsq_client::Client::new(config, Arc::new(nsq_client::TcpDialer)).unwrap())
    }

    /// Returns the number of messages queued, in flight or deferred at all brokers, or
    /// `None` for a stub server.
    pub fn count_unfinished(&self) -> Option<u64> {
        fn sum_queues(queues: &Value) -> u64 {
            let count_own = |queue: &Value| {
                let counts = ["depth", "in_flight_count", "deferred_count"].iter();
                counts.filter_map(|name| queue[name].as_u64()).sum::<u64>()
            };
            let queues = queues.as_array().into_iter().flatten();
            queues.map(|queue| count_own(queue) + sum_queues(&queue["channels"])).sum()
        }
        let count_at = |broker: &Broker| {
            sum_queues(&broker.http().get(STATS_PATH).assert_ok().json()["topics"])
        };
        matches!(self.server, Server::Ours | Server::Go)
            .then(|| self.list_brokers().map(count_at).sum())
    }
}

/// Starts `hub_count` hubs that replicate every shard, and declares the load's topics.
fn start_cluster(nsqd: Nsqd, load: &Load, hub_count: u32) -> Cluster {
    let channels = (0..load.workload.channels.max(1)).map(format_channel_name);
    let topic = DeclaredTopic {
        settings: Some(TopicSettings { acks: Some(load.acks), ..TopicSettings::default() }),
        channels: channels.map(|name| (name, Default::default())).collect(),
        ..Default::default()
    };
    let addresses = (0..hub_count).map(|_| find_unused_address());
    let addresses = addresses.map(|hub| (hub, load.environment.expose_address(hub))).collect();
    let mut cluster = Cluster::start_at(
        nsqd,
        addresses,
        hub_count,
        &format_topic_name(0),
        topic.clone(),
        |_, _| (),
    );
    cluster.wait_until_replicated();
    cluster.edit_desired_state(|state| {
        state
            .topics
            .extend((1..load.topics).map(|index| (format_topic_name(index), topic.clone())));
    });
    cluster.wait_for_hubs();
    cluster
}

fn build_flags(server: Server, load: &Load, directory: &Path) -> Vec<String> {
    let file = |flag: &str, name: &str, text: String| {
        fs::write(directory.join(name), text).unwrap();
        format!("--{flag}={}", directory.join(name).display())
    };
    let mut flags = match load.setup {
        Setup::Layer(StreamLayer::Tls) => {
            let identity = CertificateAuthority::generate().issue("127.0.0.1");
            vec![
                file("tls-cert", "cert", identity.certificate),
                file("tls-key", "key", identity.key),
            ]
        }
        Setup::Hub { threads: Some(threads), .. } => vec![format!("--threads={threads}")],
        _ => {
            Vec::from_iter(build_manifests(load).map(|text| file("manifests", "topic.yaml", text)))
        }
    };
    flags.extend((server == Server::Ours).then(|| format!("--default-acks={}", load.acks)));
    flags
}

fn build_manifests(load: &Load) -> Option<String> {
    let limit_spec;
    let (topic_spec, channel_spec) = match load.workload.setting {
        Some(Setting::Ordering) => ("", "ordering: {key: /key}"),
        Some(Setting::Priority(_)) => ("", "priority: {key: /key}"),
        Some(Setting::Deduplication) => ("deduplicate: {key: /id, window: 10m}", ""),
        Some(Setting::Filter) => ("", "filter: [{key: /id, matches: '[02468ace]$'}]"),
        None if matches!(load.kind, LoadKind::Redrive(_)) => ("", "deadLetter: {maxAttempts: 1}"),
        Some(Setting::Retry) => ("", "retry: {initialDelay: 100ms}"),
        Some(Setting::RateLimit(rate)) => {
            limit_spec = format!("rateLimit: {{messagesPerSecond: {rate}}}");
            ("", limit_spec.as_str())
        }
        Some(Setting::MaxInFlight(count)) => {
            limit_spec = format!("maxInFlight: {count}");
            ("", limit_spec.as_str())
        }
        None => return None,
    };
    let resource = |kind, name: &str, spec| {
        format!(
            "---\n{{apiVersion: kube-nsq.dev/v1alpha1, kind: {kind}, metadata: {{name: {name}}}, spec: {spec}}}\n"
        )
    };
    let topic = format_topic_name(0);
    let channel = format!("{{topic: {topic}, {channel_spec}}}");
    let channels = (0..load.workload.channels)
        .map(|index| resource("Channel", &format_channel_name(index), channel.clone()));
    Some(
        resource("Topic", &topic, format!("{{cluster: main, {topic_spec}}}"))
            + &String::from_iter(channels),
    )
}

/// Writes `nsqd.dat` with the load's channels. Go nsqd rewrites that file for each new channel,
/// which is too slow for thousands. Our nsqd reads it too.
fn write_metadata_file(load: &Load, data: &Path) {
    if load.topics > 1 && load.kind != LoadKind::NewTopics {
        let channel = |index| json!({ "name": format_channel_name(index) });
        let channels = Vec::from_iter((0..load.workload.channels).map(channel));
        let topic = |index| json!({ "name": format_topic_name(index), "channels": channels });
        let list = json!({ "topics": Vec::from_iter((0..load.topics).map(topic)) });
        fs::write(data.join("nsqd.dat"), list.to_string()).unwrap();
    }
}
