//! Runs a load once. Panics if any message is lost, duplicated or altered.

mod clients;
mod cluster;
mod delays;
mod memory;
mod messages;
mod throughput;
mod time;

use std::time::{Duration, Instant};

use nsq_broker_tests::{Nsqd, ResourceUsage};
use nsq_load::{Generator, PublishMethod, WireProtocol};

use crate::fixture::Fixture;
use crate::load::{Load, LoadKind};
use crate::measurement::{Measurements, Metric};
use crate::nats::NatsCluster;
use crate::server::Server;
use crate::{Options, stub};

const MIB: f64 = (1 << 20) as f64;

/// Starts `server`, runs `load` on it, and returns the measurements.
pub fn run(options: &Options, server: Server, load: Load) -> Measurements {
    let duration = options.duration;
    let program = options.get_program(server).expect("only servers that were given are run");
    let nsqd = match server {
        Server::Nats | Server::JetStream | Server::JetStreamFsync => {
            let nats = NatsCluster::start(&program, server, load.environment);
            let mut generator = nats.create_generator(load.workload);
            return measure_steady_state(&mut generator, &nats.pids(), duration);
        }
        Server::Floor | Server::Null => stub::configure_stub(&program, server, &load),
        Server::Ours | Server::OursLocal | Server::Go => Nsqd::new(program),
    };
    let server = if server == Server::OursLocal { Server::Ours } else { server };
    let mut fixture =
        Fixture::start(nsqd.with_wrapper(load.environment.build_wrapper()), server, load);
    match (load.kind, &options.wrk, &options.python) {
        (LoadKind::Rate, Some(wrk), _) if load.workload.method == PublishMethod::HttpPub => {
            clients::measure_wrk(&fixture, wrk, duration)
        }
        (LoadKind::Rate, ..) => throughput::measure_rate(&fixture, duration),
        (LoadKind::Drain(backlog), ..) => throughput::measure_drain(&fixture, backlog),
        (LoadKind::Deferred(count), ..) => throughput::measure_deferred(&fixture, count),
        (LoadKind::ScatteredDelays(count), ..) => {
            delays::measure_scattered(&mut fixture, count, options.runs)
        }
        (LoadKind::Restart(backlog), ..) => {
            time::measure_restart(&mut fixture, backlog, options.runs)
        }
        (LoadKind::Latency { client_buffering }, ..) => {
            time::measure_latency(&fixture, client_buffering, duration)
        }
        (LoadKind::Scrape(target), ..) => time::measure_scrape(&fixture, target),
        (LoadKind::NewTopics, ..) => time::measure_new_topics(&fixture),
        (LoadKind::Delete(backlog), ..) => messages::measure_delete(&fixture, backlog),
        (LoadKind::Redrive(count), ..) => messages::measure_redrive(&fixture, count),
        (LoadKind::LowRateCpu(rate), ..) => time::measure_low_rate_cpu(&fixture, rate, duration),
        (LoadKind::SlowConsumer, ..) => cluster::measure_slow_consumer(&fixture, duration),
        (LoadKind::Failover { busy_topic_count }, ..) => {
            cluster::measure_failover(&mut fixture, busy_topic_count)
        }
        (LoadKind::CatchUp(backlog), ..) => cluster::measure_catch_up(&mut fixture, backlog),
        (LoadKind::IdleMemory, ..) => memory::measure_idle(&fixture),
        (LoadKind::StalledMemory(count), ..) => memory::measure_stalled(&fixture, count),
        (LoadKind::Pynsq, _, python) => clients::measure_pynsq(
            &fixture,
            python.as_ref().expect("without it the load is left out"),
            duration,
        ),
    }
}

/// A client's own report of a run.
struct ClientReport {
    messages: u64,
    time: Duration,
    cpu: Duration,
}

/// Measures the elapsed and CPU time of `work`, which runs in this process and returns a message
/// count.
fn time_in_process(work: impl FnOnce() -> u64) -> ClientReport {
    let cpu = || ResourceUsage::measure(std::process::id()).cpu;
    let (before, start) = (cpu(), Instant::now());
    ClientReport { messages: work(), time: start.elapsed(), cpu: cpu() - before }
}

/// Runs `work`, and measures the total resource usage of the server processes `pids`.
fn measure_servers(pids: &[u32], work: impl FnOnce() -> ClientReport) -> Measurements {
    let usages = || pids.iter().copied().map(ResourceUsage::measure);
    let cpu = || usages().map(|usage| usage.cpu.as_secs_f64()).sum::<f64>();
    let before = cpu();
    let work = work();
    let (cpu, messages, seconds) = (cpu() - before, work.messages as f64, work.time.as_secs_f64());
    Measurements::from([
        (Metric::Rate, messages / seconds),
        (Metric::Cpu, cpu / messages * 1e6),
        (Metric::ServerCpuPercent, cpu / seconds * 100.0),
        (Metric::ClientCpuPercent, work.cpu.as_secs_f64() / seconds * 100.0),
        (Metric::Peak, usages().map(|usage| usage.peak_resident_bytes as f64 / MIB).sum()),
    ])
}

/// Measures `generator` for `duration` after a warm-up, then verifies that every message sent was
/// delivered.
fn measure_steady_state(
    generator: &mut Generator<impl WireProtocol>,
    pids: &[u32],
    duration: Duration,
) -> Measurements {
    let mut run_for = |duration| {
        let (end, before) = (Instant::now() + duration, generator.completed_count());
        generator
            .run(u64::MAX, |this| Instant::now() >= end && this.completed_count() > before)
            .unwrap();
        generator.completed_count() - before
    };
    run_for(duration / 10);
    let measurements = measure_servers(pids, || time_in_process(|| run_for(duration)));
    generator.run_to_completion(0).unwrap();
    measurements
}

fn wait_for_message_count(fixture: &Fixture, count: u64) {
    let what = format!("the broker to hold {count} messages");
    nsq_broker_tests::wait_until(&what, || {
        fixture.count_unfinished().is_none_or(|unfinished_count| unfinished_count == count)
    });
}
