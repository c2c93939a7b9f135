//! Memory and connection limits: clients that would exceed them are throttled or rejected, and
//! other clients are still served.

mod input;
mod output;
mod ports;
mod queues;

use std::thread;

use nsq_broker_tests::{Broker, Client, Cluster, Frame, Nsqd, wire};
use nsq_settings::Acks;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

const MIB: usize = 1 << 20;

/// A sidecar's default memory limit.
const SIDECAR_LIMIT_MIB: u64 = 128;
/// A memory limit that a debug build reaches quickly.
const SMALL_LIMIT_MIB: u64 = 32;

const MEMORY_ERROR: &str = "the broker is near its memory limit of";

fn create_nsqd_with_memory_limit(limit_mib: u64) -> Nsqd {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
    create_nsqd().with_flag(format!("--max-memory={limit_mib}MiB"))
}

#[track_caller]
fn assert_peak_memory_within_limit(broker: &Broker) {
    let command = std::fs::read_to_string(format!("/proc/{}/cmdline", broker.pid())).unwrap();
    let (mebibytes, _) = command.split_once("--max-memory=").unwrap().1.split_once("MiB").unwrap();
    let limit = mebibytes.parse::<u64>().unwrap() << 20;
    let usage = broker.measure_usage();
    assert!(usage.peak_resident_bytes - usage.code_bytes < limit, "{usage:?}");
}

/// A well-behaved producer and consumer that connect before the load starts.
struct ControlClients {
    producer: Client,
    consumer: Client,
}

impl ControlClients {
    fn new(broker: &Broker) -> Self {
        Self { producer: broker.connect(), consumer: broker.connect().subscribe("control", "c", 1) }
    }

    #[track_caller]
    fn assert_served(&mut self, len: usize) {
        let body = vec![b'b'; len];
        self.producer.publish("control", &body);
        assert!(self.consumer.consume(1)[0].body == body);
    }
}

/// Runs `action` for each item, each on its own thread.
fn run_concurrently<T: Send, R: Send>(items: Vec<T>, action: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| action(item))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Pipelines commands in groups of 100 until one is rejected. Returns the number of accepted
/// commands, and the error.
fn send_until_rejected(broker: &Broker, command: impl Fn(usize) -> Vec<u8>) -> (usize, String) {
    let mut client = broker.connect();
    for index in 0..1_000_000 {
        if index % 100 == 0 {
            client.send(Vec::from_iter((index..index + 100).flat_map(&command)));
        }
        if let Frame::Error(rejection) = client.read_frame().unwrap() {
            return (index, rejection);
        }
    }
    panic!("no command was rejected")
}

/// Raises the heap above the threshold of `nsq_memory_scarce`, with memory that is never freed.
///
/// It creates empty ephemeral topics until one is rejected, and then adds a margin of 250 kB of
/// messages to one. Publishing to each topic would fill the heap mostly with log caches, which the
/// broker frees 250 ms later.
#[track_caller]
fn create_memory_pressure(broker: &Broker) {
    let http = broker.http();
    let rejection = (0..100_000)
        .map(|index| http.post(&format!("/topic/create?topic=t{index}#ephemeral"), ""))
        .find(|response| response.status != 200)
        .expect("no topic was rejected");
    assert!(rejection.body.contains(MEMORY_ERROR), "{rejection:?}");
    publish_each(broker, "t0#ephemeral", &[[b'x'; 10_000]; 25]);
    assert_memory_pressure(broker);
}

#[track_caller]
fn assert_memory_pressure(broker: &Broker) {
    assert!(broker.http().get("/metrics").assert_ok().body.contains("\nnsq_memory_scarce 1\n"));
}

fn count_memory_rejections(broker: &Broker) -> f64 {
    fetch_metric(broker, "nsq_publishes_refused_total", &[("reason", "memory")]).unwrap()
}

#[test]
fn port_accepts_one_connection_per_32_kib_of_memory() {
    let broker = create_nsqd_with_memory_limit(SMALL_LIMIT_MIB).start();
    let subscribe = |_| broker.connect().subscribe("t", "c", 1);
    let mut consumers = Vec::from_iter((0..1024).map(subscribe));
    let rejection = broker.connect().call("SUB t c\n");
    assert_eq!(
        rejection,
        Frame::Error("E_INVALID this port has reached its limit of 1024 connections".into())
    );
    broker.http().post("/pub?topic=t", "HTTP has its own connection limit").assert_ok();

    consumers.truncate(1000);
    let publish = wire::encode_command("PUB t", "x");
    nsq_broker_tests::wait_until("a connection slot", || {
        broker.connect().call(&publish).summary() == "OK"
    });
}

#[test]
fn connection_limit_reserves_descriptors_for_files() {
    let broker =
        create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).with_shell_setup("ulimit -n 200").start();
    let mut control_clients = ControlClients::new(&broker);
    let _idle =
        Vec::from_iter((0..150).map(|_| Client::connect_without_magic(broker.address("HTTP"))));
    let rejection = broker.http().get("/ping");
    assert_eq!(rejection.status, 503);
    assert_eq!(rejection.json()["detail"], "this port has reached its limit of 150 connections");
    control_clients.assert_served(100);
}

#[test]
fn memory_limit_defaults_to_the_host_limit() {
    let fetch_limit = |nsqd: Nsqd| {
        let page = nsqd.start().http().get("/metrics").assert_ok().body;
        let line = page.lines().find_map(|line| line.strip_prefix("nsq_memory_limit_bytes "));
        line.unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(
        fetch_limit(create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB)),
        SIDECAR_LIMIT_MIB << 20
    );
    let machine = rustix::system::sysinfo();
    let total = machine.totalram * u64::from(machine.mem_unit);
    assert!((SIDECAR_LIMIT_MIB << 20..=total).contains(&fetch_limit(create_nsqd())));
}
