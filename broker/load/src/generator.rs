//! Drives all of a load's connections from one thread, leaving the other cores to the broker. Only
//! connections that are ready are processed.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::ensure;
use mio::{Events, Poll, Token};

use crate::connection::Connection;
use crate::consumer::Consumer;
use crate::producer::Producer;
use crate::verifier::DeliveryVerifier;
use crate::{Nsq, STALL_TIMEOUT, WireProtocol, Workload};

/// Publishes and consumes a workload, and verifies every delivery.
pub struct Generator<D = Nsq> {
    protocol: D,
    workload: Workload,
    poll: Poll,
    topics: Vec<Topic>,
    /// Indexed by mio token.
    clients: Vec<Client>,
    /// The indexes of the clients to process next.
    run_queue: VecDeque<usize>,
    acknowledged: u64,
    /// Counts a message once for each channel.
    delivered: u64,
}

struct Topic {
    verifier: DeliveryVerifier,
    /// Producers that are waiting for the consumers to catch up.
    blocked_producers: VecDeque<usize>,
}

struct Client {
    connection: Connection,
    topic: usize,
    role: Role,
    is_scheduled: bool,
    is_blocked: bool,
}

enum Role {
    Producer(Producer),
    Consumer(Consumer),
}

impl<D: WireProtocol> Generator<D> {
    /// Creates a generator with no topics.
    pub fn new(protocol: D, workload: Workload) -> anyhow::Result<Self> {
        let (topics, clients, run_queue, acknowledged, delivered) = Default::default();
        let poll = Poll::new()?;
        Ok(Self { protocol, workload, poll, topics, clients, run_queue, acknowledged, delivered })
    }

    /// Adds a topic and its producers. Topics are indexed from 0 in the order added. `open` returns
    /// a socket that is ready for commands.
    pub fn add_topic(
        &mut self,
        name: &str,
        mut open: impl FnMut() -> anyhow::Result<TcpStream>,
    ) -> anyhow::Result<()> {
        self.topics.push(Topic {
            verifier: DeliveryVerifier::new(self.workload),
            blocked_producers: VecDeque::new(),
        });
        (0..self.workload.producers).try_for_each(|_| {
            let producer = Producer::new(self.protocol, name, &self.workload);
            self.add_client(open()?, self.topics.len() - 1, Role::Producer(producer))
        })
    }

    /// Adds a consumer of the given topic and channel indexes. `socket` must have sent SUB and RDY.
    pub fn add_consumer(
        &mut self,
        topic: usize,
        channel: usize,
        socket: TcpStream,
    ) -> anyhow::Result<()> {
        self.topics[topic].verifier.add_channel(channel);
        self.add_client(socket, topic, Role::Consumer(Consumer::new(channel)))
    }

    fn add_client(&mut self, socket: TcpStream, topic: usize, role: Role) -> anyhow::Result<()> {
        let connection = Connection::new(socket, self.poll.registry(), Token(self.clients.len()))?;
        self.clients.push(Client {
            connection,
            topic,
            role,
            is_scheduled: false,
            is_blocked: false,
        });
        Ok(())
    }

    /// Returns the number of messages that the broker has acknowledged.
    pub fn acknowledged_count(&self) -> u64 {
        self.acknowledged
    }

    /// Returns the number of messages finished, counted once per channel.
    pub fn delivered_count(&self) -> u64 {
        self.delivered
    }

    /// Returns the number of messages delivered or, for a workload without channels, acknowledged.
    pub fn completed_count(&self) -> u64 {
        if self.workload.channels == 0 { self.acknowledged } else { self.delivered }
    }

    /// Consumes, and publishes up to `total` messages to each topic, until `is_done` returns
    /// `true`.
    pub fn run(
        &mut self,
        total: u64,
        mut is_done: impl FnMut(&Self) -> bool,
    ) -> anyhow::Result<()> {
        let mut events = Events::with_capacity(1024);
        let (mut last_count, mut last_progress_time) = (0, Instant::now());
        (0..self.clients.len()).for_each(|index| self.schedule_client(index));
        loop {
            for _ in 0..self.run_queue.len() {
                let index = self.run_queue.pop_front().expect("only this loop pops the queue");
                self.run_once(index, total)?;
            }
            if is_done(self) {
                return Ok(());
            }
            let count = self.acknowledged + self.delivered;
            if count > last_count {
                (last_count, last_progress_time) = (count, Instant::now());
            }
            ensure!(
                last_progress_time.elapsed() < STALL_TIMEOUT,
                "no acknowledgement or delivery for {STALL_TIMEOUT:?}: the broker stalled or lost messages"
            );
            let timeout = if self.run_queue.is_empty() { STALL_TIMEOUT } else { Duration::ZERO };
            if let Err(error) = self.poll.poll(&mut events, Some(timeout)) {
                ensure!(error.kind() == ErrorKind::Interrupted, error);
            }
            for event in &events {
                self.clients[event.token().0].connection.record_readiness(event);
                self.schedule_client(event.token().0);
            }
        }
    }

    fn schedule_client(&mut self, index: usize) {
        if !std::mem::replace(&mut self.clients[index].is_scheduled, true) {
            self.run_queue.push_back(index);
        }
    }

    fn run_once(&mut self, index: usize, total: u64) -> anyhow::Result<()> {
        let Client { connection, topic, role, is_scheduled, is_blocked } = &mut self.clients[index];
        let Topic { verifier, blocked_producers } = &mut self.topics[*topic];
        *is_scheduled = false;
        match role {
            Role::Consumer(consumer) => {
                self.delivered += consumer.run_once(self.protocol, connection, verifier)?;
            }
            Role::Producer(producer) => {
                let command_limit = verifier.available_commands(total);
                self.acknowledged +=
                    producer.run_once(self.protocol, connection, verifier, command_limit)?;
                if producer.can_send(&self.workload) && connection.is_writable() && !*is_blocked {
                    *is_blocked = true;
                    blocked_producers.push_back(index);
                }
            }
        }
        let has_input = connection.is_readable();
        // While the window has capacity, each step schedules the next blocked producer.
        if let Some(next) =
            blocked_producers.pop_front_if(|_| verifier.available_commands(total) > 0)
        {
            self.clients[next].is_blocked = false;
            self.schedule_client(next);
        }
        if has_input {
            self.schedule_client(index);
        }
        Ok(())
    }

    /// Publishes up to `total` messages to each topic, then waits until every message sent is
    /// acknowledged, and finished on every channel.
    pub fn run_to_completion(&mut self, total: u64) -> anyhow::Result<()> {
        let mut complete_topics = 0;
        self.run(total, |generator| {
            let is_complete = |topic: &&Topic| topic.verifier.is_complete(total);
            complete_topics +=
                generator.topics[complete_topics..].iter().take_while(is_complete).count();
            complete_topics == generator.topics.len()
                && generator.clients.iter().all(|client| client.connection.is_writable())
        })
    }
}
