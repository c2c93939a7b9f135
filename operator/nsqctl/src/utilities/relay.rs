//! The `relay` command, also known as `nsq_to_nsq`.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures::future::join_all;
use nsq_api::names;
use nsq_client::{Client, Consumer, Message, Producer};

use super::json_filter::JsonFilter;
use super::pool::{self, DestinationPool};
use super::subscription;
use crate::client::{build_config, create_dialer};
use crate::context::Context;
use crate::error::make_usage_error;
use crate::kubernetes::Cluster;
use crate::values;

/// Publish messages to other brokers, and finish each once it is acknowledged
///
/// It consumes one channel, and every channel of the destination receives its messages. To move
/// each channel's backlog into that channel, use `nsqctl drain`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl -n shop relay --topic orders --nsqd-tcp-address old:4150
  nsqctl relay --topic orders --destination-nsqd-tcp-address 127.0.0.1:4150
  nsq_to_nsq -topic orders -destination-topic paid -require-json-field state \\
    -require-json-value paid -nsqd-tcp-address old:4150 -destination-nsqd-tcp-address main:4150")]
pub struct Args {
    /// The topic; may be repeated
    #[arg(long, required = true, value_parser = values::parse_name)]
    topic: Vec<String>,
    /// The channel
    #[arg(long, default_value = "nsq_to_nsq", value_parser = values::parse_name)]
    channel: String,
    /// A broker to publish to; may be repeated [default: the kubeconfig's NsqCluster]
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_tcp_address)]
    destination_nsqd_tcp_address: Vec<String>,
    /// The topic to publish to [default: each message's own]
    #[arg(long, value_name = "TOPIC", value_parser = values::parse_name_or_empty)]
    destination_topic: Option<String>,
    /// Like --consumer-opt, for the destinations
    #[arg(long, value_name = "NAME,VALUE")]
    producer_opt: Vec<String>,
    #[command(flatten)]
    pool: pool::Args,
    #[command(flatten)]
    filter: JsonFilter,
    #[command(flatten)]
    source: subscription::Args,
}

/// A consumed message that is being published.
struct PendingMessage {
    message: Message,
    /// The body after filtering.
    body: Bytes,
    /// The destinations that did not acknowledge it.
    failed_destinations: Vec<usize>,
    must_requeue: bool,
}

/// For each destination, the indexes of the batch's messages to publish to it.
type Assignments = Vec<Vec<usize>>;

impl Args {
    /// Relays every topic until a signal arrives.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        self.filter.warn_if_value_is_unused();
        let config = build_config(context, &self.producer_opt)?;
        let cluster = self.find_destination_cluster(context).await?;
        let client = Client::new(config, create_dialer(cluster.as_ref()))?;
        let mut destination_names = self.destination_nsqd_tcp_address.clone();
        let mut groups = Vec::from_iter(destination_names.iter().map(|name| vec![name.clone()]));
        let subscriber = match cluster {
            Some(cluster) => {
                destination_names.push(format!("NsqCluster {}", cluster.id()));
                groups.push(cluster.list_hub_addresses(names::TCP_PORT).await?);
                self.source.build_subscriber_or(context, cluster).await?
            }
            None => self.source.build_subscriber(context).await?,
        };
        let pool = RefCell::new(DestinationPool::new(&self.pool, destination_names));
        let consumers = subscriber.subscribe_all(&self.topic, &self.channel).await?;
        join_all(consumers.into_iter().map(|(topic, consumer)| {
            let producers = groups.iter().map(|group| Producer::new(client.clone(), group.clone()));
            self.relay_topic(
                self.get_destination_topic(topic),
                consumer,
                producers.collect(),
                &pool,
            )
        }))
        .await;
        Ok(())
    }

    /// Finds the kubeconfig's cluster, unless the destinations have addresses.
    async fn find_destination_cluster(
        &self,
        context: &Context,
    ) -> anyhow::Result<Option<Arc<Cluster>>> {
        const FLAG: &str = "--destination-nsqd-tcp-address";
        if !self.destination_nsqd_tcp_address.is_empty() {
            return Ok(None);
        }
        let is_loop = |topic: &&String| self.get_destination_topic(topic) == *topic;
        if let Some(topic) =
            self.topic.iter().find(is_loop).filter(|_| !self.source.has_addresses())
        {
            return Err(make_usage_error(format!(
                "the topic {topic} would be relayed to itself; specify the source's address, \
                 {FLAG} or another --destination-topic"
            )));
        }
        Cluster::find_unless_addressed(context, false, FLAG).await
    }

    fn get_destination_topic<'a>(&'a self, source_topic: &'a str) -> &'a str {
        self.destination_topic.as_deref().filter(|name| !name.is_empty()).unwrap_or(source_topic)
    }

    async fn relay_topic(
        &self,
        topic: &str,
        mut consumer: Consumer,
        mut producers: Vec<Producer>,
        pool: &RefCell<DestinationPool>,
    ) {
        while let Some(arrived) = consumer.next().await {
            let (mut batch, mut assignments) =
                self.assign_messages(arrived, producers.len(), &mut pool.borrow_mut());
            while assignments.iter().any(|indexes| !indexes.is_empty()) {
                let sends = producers.iter_mut().zip(&assignments).enumerate();
                let sends = sends.map(|(destination, (producer, indexes))| {
                    publish_messages(producer, topic, &batch, indexes, destination, pool)
                });
                let failures = join_all(sends).await;
                assignments = reassign_failures(failures, &mut batch, &pool.borrow());
            }
            for PendingMessage { message, must_requeue, .. } in batch {
                if must_requeue { message.fail() } else { message.finish() }
            }
        }
        consumer.close().await;
    }

    /// Finishes the messages that the filter drops, and assigns the others to destinations.
    fn assign_messages(
        &self,
        arrived: Vec<Message>,
        destination_count: usize,
        pool: &mut DestinationPool,
    ) -> (Vec<PendingMessage>, Assignments) {
        let mut assignments = vec![Vec::new(); destination_count];
        let (mut batch, now) = (Vec::with_capacity(arrived.len()), Instant::now());
        for message in arrived {
            let body = self.filter.apply(message.body()).unwrap_or_else(|error| {
                tracing::warn!(
                    "message {} is not a JSON object: {error}",
                    message.id().escape_ascii()
                );
                None
            });
            let Some(body) = body else {
                message.discard();
                continue;
            };
            assignments[pool.select_destinations(now)]
                .iter_mut()
                .for_each(|indexes| indexes.push(batch.len()));
            batch.push(PendingMessage {
                message,
                body,
                failed_destinations: Vec::new(),
                must_requeue: false,
            });
        }
        (batch, assignments)
    }
}

/// Assigns each failed message to a fallback destination, or marks it for requeueing if it has none.
fn reassign_failures(
    failures: Assignments,
    batch: &mut [PendingMessage],
    pool: &DestinationPool,
) -> Assignments {
    let (mut assignments, now) = (vec![Vec::new(); failures.len()], Instant::now());
    for (destination, indexes) in failures.into_iter().enumerate() {
        for index in indexes {
            let pending = &mut batch[index];
            pending.failed_destinations.push(destination);
            match pool.select_fallback(&pending.failed_destinations, now) {
                Some(fallback) => assignments[fallback].push(index),
                None => pending.must_requeue = true,
            }
        }
    }
    assignments
}

/// Publishes the messages of `batch` at `indexes`. Returns the indexes that were not acknowledged.
async fn publish_messages(
    producer: &mut Producer,
    topic: &str,
    batch: &[PendingMessage],
    indexes: &[usize],
    destination: usize,
    pool: &RefCell<DestinationPool>,
) -> Vec<usize> {
    let bodies: Vec<_> = indexes.iter().map(|&index| &batch[index].body).collect();
    let (mut next, mut failed) = (0, Vec::new());
    while next < bodies.len() {
        let start_time = Instant::now();
        let Err(error) = producer.publish(topic, &bodies[next..]).await else {
            pool.borrow_mut().record_success(destination, bodies.len() - next, start_time);
            break;
        };
        pool.borrow_mut().record_failure(destination, &error.cause);
        next += error.acknowledged;
        // After a rejection, continue with the messages that follow it.
        let end = if error.is_rejection { next + 1 } else { bodies.len() };
        failed.extend(&indexes[next..end]);
        next = end;
    }
    failed
}
