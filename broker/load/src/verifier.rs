//! Verifies a topic's deliveries against the messages sent to it.

use anyhow::{Context, ensure};

use crate::body::{self, KEY_COUNT};
use crate::{Setting, Workload};

/// Counts a topic's sent, acknowledged and finished messages, and checks each delivery.
pub struct DeliveryVerifier {
    workload: Workload,
    /// The number of messages sent, which is also the next sequence number.
    sent: u64,
    acknowledged: u64,
    channels: Vec<ChannelProgress>,
    expected_body: Vec<u8>,
}

#[derive(Default)]
struct ChannelProgress {
    finished: u64,
    requeued: u64,
    /// A bitmap of the finished sequence numbers.
    finished_bitmap: Vec<u64>,
    last_of_key: Vec<Option<u64>>,
}

impl DeliveryVerifier {
    /// Creates a verifier with no channels.
    pub fn new(workload: Workload) -> Self {
        let expected_body = body::build_template(&workload);
        Self { workload, sent: 0, acknowledged: 0, channels: Vec::new(), expected_body }
    }

    /// Returns the workload being verified.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// Writes the next sequence number into `body`, and counts it as sent.
    #[inline]
    pub fn record_sent(&mut self, body: &mut [u8]) {
        body::write_sequence_number(&self.workload, body, self.sent);
        self.sent += 1;
    }

    /// Counts `message_count` more messages as acknowledged.
    pub fn record_acknowledged(&mut self, message_count: u64) {
        self.acknowledged += message_count;
    }

    /// Adds the channels up to `index`. Producers are then limited by the slowest of them.
    pub fn add_channel(&mut self, index: usize) {
        self.channels.resize_with(self.channels.len().max(index + 1), ChannelProgress::default);
    }

    /// Returns the number of messages that the slowest channel has finished or filtered out.
    fn min_completed_count(&self) -> Option<u64> {
        let finished = self.channels.iter().map(|channel| channel.finished).min()?;
        Some(finished * if self.workload.setting == Some(Setting::Filter) { 2 } else { 1 })
    }

    /// Returns how many more commands may be sent now, without exceeding the window or `total`
    /// messages.
    pub fn available_commands(&self, total: u64) -> u64 {
        let window = self
            .min_completed_count()
            .map_or(total, |completed| completed + self.workload.outstanding);
        total.min(window).saturating_sub(self.sent) / self.workload.method.batch_size() as u64
    }

    /// Returns whether at least `total` messages were sent, and all are acknowledged and finished.
    pub fn is_complete(&self, total: u64) -> bool {
        self.sent >= total
            && self.acknowledged == self.sent
            && self.min_completed_count().is_none_or(|completed| completed == self.sent)
    }

    /// Checks that a message is unaltered, is not a duplicate, and satisfies the channel's setting.
    /// Returns `true` to finish it, and `false` to requeue it.
    #[inline]
    pub fn verify_delivery(
        &mut self,
        channel: usize,
        attempts: u16,
        body: &[u8],
    ) -> anyhow::Result<bool> {
        let (workload, channel) = (&self.workload, &mut self.channels[channel]);
        let number =
            body::read_sequence_number(workload, body).context("a body has no sequence number")?;
        let is_intact = body::is_intact(workload, body, &mut self.expected_body, number);
        ensure!(
            number < self.sent && is_intact,
            "the body of message {number} differs from what was sent"
        );
        if attempts <= workload.requeues {
            channel.requeued += 1;
            let is_expected = channel.requeued <= self.sent * u64::from(workload.requeues);
            ensure!(
                is_expected,
                "message {number} was requeued too often, and its attempts are still {attempts}"
            );
            return Ok(false);
        }
        match workload.setting {
            Some(Setting::Ordering) => {
                channel.last_of_key.resize(KEY_COUNT, None);
                let last = channel.last_of_key[body::compute_key(number)].replace(number);
                ensure!(last < Some(number), "message {number} was delivered out of order");
            }
            Some(Setting::Priority(priority_count)) => {
                channel.last_of_key.resize(priority_count.into(), None);
                let priority = body::compute_priority(number, priority_count);
                let last = channel.last_of_key[usize::from(priority)].replace(number);
                ensure!(
                    last < Some(number),
                    "message {number} is out of order in priority {priority}"
                );
            }
            Some(Setting::Filter) => ensure!(
                number % 2 == 0,
                "message {number} was delivered although the filter excludes it"
            ),
            _ => {}
        }
        let (word, bit) = (number as usize / 64, 1 << (number % 64));
        if word >= channel.finished_bitmap.len() {
            channel.finished_bitmap.resize(self.sent.div_ceil(64) as usize, 0);
        }
        ensure!(channel.finished_bitmap[word] & bit == 0, "message {number} was delivered twice");
        channel.finished_bitmap[word] |= bit;
        channel.finished += 1;
        Ok(true)
    }
}
