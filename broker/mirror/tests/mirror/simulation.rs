//! Three replicas under random writes and faults. No committed record may be lost, and the replicas
//! must converge. `MIRROR_SEEDS=FIRST..END` selects the seeds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use nsq_log::{Log, Position};
use nsq_mirror::{SessionOptions, Source};
use nsq_storage_tests::DiskOperation;
use tokio::time::sleep;

use crate::fixture::*;

const NODE_COUNT: usize = 3;
const STEP_COUNT: usize = 150;
const TOPICS: [&str; 3] = ["a", "b", "c"];

/// An open log, and the records that must be in it.
struct Topic {
    log: Log,
    committed: BTreeMap<Position, Vec<u8>>,
    pending: BTreeMap<Position, Vec<u8>>,
    committed_segment: u64,
}

struct Replica {
    node: Node,
    session: Option<Session>,
    is_in_sync: bool,
    has_faults: bool,
}

struct Simulation {
    rng: Rng,
    replicas: [Replica; NODE_COUNT],
    leader_index: usize,
    source: Arc<Source>,
    topics: BTreeMap<&'static str, Topic>,
}

impl Simulation {
    async fn run(seed: u64) {
        fastrand::seed(seed);
        let mut rng = Rng::with_seed(seed);
        let replicas: [_; NODE_COUNT] = std::array::from_fn(|index| Replica {
            node: Node::new(rng.u64(..)),
            session: None,
            is_in_sync: index == 0,
            has_faults: false,
        });
        let source = replicas[0].node.files.lead().await.unwrap();
        let mut simulation =
            Self { rng, replicas, leader_index: 0, source, topics: BTreeMap::new() };
        for _ in 0..STEP_COUNT {
            simulation.run_step().await;
            for _ in 0..simulation.rng.usize(..4) {
                tokio::task::yield_now().await;
            }
        }
        simulation.check_convergence().await;
    }

    async fn run_step(&mut self) {
        let name = TOPICS[self.rng.usize(..TOPICS.len())];
        let index = (self.leader_index + self.rng.usize(1..NODE_COUNT)) % NODE_COUNT;
        match self.rng.u32(..100) {
            0..50 => self.append_to_topic(name),
            50..58 => self.free_segment(name),
            58..60 => {
                self.topics.remove(name);
                self.source.directory().child("topics").child(name).remove_all().unwrap();
            }
            60..63 => {
                let contents = self.rng.u64(..).to_string();
                self.source.directory().replace("catalog.json", contents.as_bytes()).unwrap();
            }
            63..70 => self.commit().await,
            70..72 => sleep(Duration::from_millis(self.rng.u64(..12_000))).await,
            72..83 => self.reconnect(index).await,
            83..89 => {
                let Replica { node, has_faults, .. } = &mut self.replicas[index];
                *has_faults = true;
                match self
                    .rng
                    .choice([None, None, Some(DiskOperation::Write), Some(DiskOperation::Sync)])
                    .unwrap()
                {
                    Some(operation) => node.disk.set_failure_rate(operation, 0.2),
                    None if node.disk.is_process_killed() => {}
                    None => node.disk.kill_after(self.rng.u64(..80)),
                }
            }
            89..93 => self.restart_node(index).await,
            93..95 => {
                self.disconnect(index).await;
                let node = Node::new(self.rng.u64(..));
                self.replicas[index] =
                    Replica { node, session: None, is_in_sync: false, has_faults: false };
                self.reconnect(index).await;
            }
            95..99 => self.fail_over().await,
            _ => self.flip_bit(name).await,
        }
    }

    fn append_to_topic(&mut self, name: &'static str) {
        let topic = self.topics.entry(name).or_insert_with(|| Topic {
            log: open_log(&self.source, name, Position::default()).unwrap(),
            committed: BTreeMap::new(),
            pending: BTreeMap::new(),
            committed_segment: 0,
        });
        let mut payload = vec![0; self.rng.usize(8..500)];
        self.rng.fill(&mut payload);
        let disk = &self.replicas[self.leader_index].node.disk;
        disk.set_failure_rate(DiskOperation::Write, 0.05);
        topic
            .pending
            .extend(append_record(&mut topic.log, &payload).map(|position| (position, payload)));
        disk.clear_faults();
    }

    fn free_segment(&mut self, name: &str) {
        let Some(topic) = self.topics.get_mut(name) else { return };
        let segments = topic.log.sealed_segments().map(|(number, _)| number);
        let segments: Vec<_> =
            segments.filter(|number| *number < topic.committed_segment).collect();
        if let Some(number) = self.rng.choice(segments) {
            topic.log.free_segment(number);
            topic.committed.retain(|position, _| position.segment != number);
        }
    }

    async fn disconnect(&mut self, index: usize) {
        if let Some(session) = self.replicas[index].session.take() {
            session.close().await;
        }
    }

    async fn reconnect(&mut self, index: usize) {
        self.disconnect(index).await;
        let replica = &mut self.replicas[index];
        let options = if replica.is_in_sync { IN_SYNC } else { UNPROTECTED };
        let options = SessionOptions { hub: index as u32, ..options };
        let buffer_len = self.rng.choice([200, 2000, 1 << 20]).unwrap();
        replica.session = Some(Session::start_with_buffer(
            &self.source,
            &replica.node.files,
            options,
            buffer_len,
        ));
    }

    async fn restart_node(&mut self, index: usize) {
        self.disconnect(index).await;
        let replica = &mut self.replicas[index];
        // A new process cannot know which pages a failed fsync has left unwritten in the cache.
        let cuts_power =
            replica.node.disk.take_failures().contains(&DiskOperation::Sync) || self.rng.bool();
        replica.node.restart(cuts_power);
        replica.has_faults = false;
        assert!(replica.node.files.is_complete() || !replica.is_in_sync);
    }

    async fn wait_for_follower(&mut self, index: usize) {
        for _ in 0..5 {
            if let Some(session) = &mut self.replicas[index].session
                && session.commit().await
            {
                return self.replicas[index].is_in_sync = true;
            }
            if self.replicas[index].has_faults {
                self.restart_node(index).await;
            }
            self.reconnect(index).await;
        }
        let session = self.replicas[index].session.as_mut().unwrap();
        panic!("{:?}", ((&mut session.leader).await, (&mut session.follower).await));
    }

    /// Waits for the in-sync followers, and adds the others with `probability`.
    async fn wait_for_followers(&mut self, probability: f32) {
        for index in 0..NODE_COUNT {
            if index != self.leader_index
                && (self.replicas[index].is_in_sync || self.rng.f32() < probability)
            {
                self.wait_for_follower(index).await;
            }
        }
    }

    async fn commit(&mut self) {
        self.topics.values_mut().for_each(|topic| flush_log(&mut topic.log));
        self.wait_for_followers(0.5).await;
        for topic in self.topics.values_mut() {
            topic.committed.append(&mut topic.pending);
            topic.committed_segment = topic.log.end().segment;
        }
    }

    /// Crashes every node, and promotes any in-sync one. It may have to do without the others.
    async fn fail_over(&mut self) {
        for index in 0..NODE_COUNT {
            self.disconnect(index).await;
        }
        self.source.fence();
        let candidates: Vec<_> =
            (0..NODE_COUNT).filter(|index| self.replicas[*index].is_in_sync).collect();
        self.leader_index = self.rng.choice(candidates).unwrap();
        for index in 0..NODE_COUNT {
            if self.replicas[index].has_faults || self.rng.bool() {
                self.restart_node(index).await;
            }
        }
        self.source = self.replicas[self.leader_index].node.files.lead().await.unwrap();
        self.wait_for_followers(0.0).await;
        for name in TOPICS {
            let Some(topic) = self.topics.get_mut(name).filter(|topic| topic.committed_segment > 0)
            else {
                self.topics.remove(name);
                self.source.directory().child("topics").child(name).remove_all().unwrap();
                continue;
            };
            let checkpoint_end = Position::start_of(topic.committed_segment);
            topic.log = retry_during_repair(|| open_log(&self.source, name, checkpoint_end)).await;
            topic.pending.clear();
        }
        self.check_records().await;
    }

    /// Corrupts a committed record on one replica, and waits for the repair.
    async fn flip_bit(&mut self, name: &str) {
        self.check_convergence().await;
        let records = self.topics.get(name).into_iter().flat_map(|topic| &topic.committed);
        let Some((position, payload)) = self.rng.choice(records.collect::<Vec<_>>()) else {
            return;
        };
        let path = format!("topics/{name}/{:010}.log", position.segment);
        let offset = position.offset as usize + self.rng.usize(..16 + payload.len());
        self.replicas[self.rng.usize(..NODE_COUNT)].node.flip_bit(&path, offset);
        if self.rng.bool() {
            self.fail_over().await;
        }
        for _ in 0..2 {
            sleep(SCRUB_TIME).await;
            self.reconnect_followers().await;
        }
        self.check_convergence().await;
    }

    async fn reconnect_followers(&mut self) {
        for index in (1..NODE_COUNT)
            .map(|distance| (self.leader_index + distance) % NODE_COUNT)
            .collect::<Vec<_>>()
        {
            self.reconnect(index).await;
        }
        self.wait_for_followers(1.0).await;
    }

    async fn check_records(&mut self) {
        for (name, topic) in &mut self.topics {
            let actual = read_records(&mut topic.log).await;
            for (position, payload) in &topic.committed {
                assert!(actual.get(position) == Some(payload), "topic {name} lost {position:?}");
            }
        }
    }

    async fn check_convergence(&mut self) {
        for index in 0..NODE_COUNT {
            if self.replicas[index].has_faults {
                self.restart_node(index).await;
            }
        }
        self.check_records().await;
        self.wait_for_followers(1.0).await;
        self.commit().await;
        let expected = self.replicas[self.leader_index].node.take_snapshot();
        for (index, replica) in self.replicas.iter().enumerate() {
            let actual = replica.node.take_snapshot();
            let path = actual
                .keys()
                .chain(expected.keys())
                .find(|path| actual.get(*path) != expected.get(*path));
            assert_eq!(path, None, "node {index} differs from the leader {}", self.leader_index);
        }
    }
}

#[test]
fn committed_records_survive_and_replicas_converge() {
    let seeds = std::env::var("MIRROR_SEEDS").unwrap_or("0..50".into());
    let (first, end) = seeds.split_once("..").expect("MIRROR_SEEDS must be FIRST..END");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(Simulation::run(seed));
    }
}
