//! The recent past of a cluster, which makes its findings stable and dates them.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use nsq_peer::Nanos;
use nsq_settings::FlowLimit;

use crate::summary::{ChannelSummary, Counters, TopicSummary, group_reports};
use crate::{ClusterState, FindingCode, SECOND, Scope, Subject, diagnose};

/// How often to call [`History::record`].
pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

/// A channel's activity is measured over this period, with samples that are this far apart.
const WINDOW: Nanos = 120 * SECOND;
const SAMPLE_SPACING: Nanos = 15 * SECOND;

/// The start of each current finding, and samples of each channel that has consumers and messages.
#[derive(Debug, Default)]
pub struct History {
    start_times: HashMap<(FindingCode, Subject), Nanos>,
    /// By the names of the topic and the channel, oldest first.
    samples: HashMap<(String, String), VecDeque<Sample>>,
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    time: Nanos,
    depth: u64,
    limited_by: Option<FlowLimit>,
    counters: Counters,
}

/// What has happened in a channel within the window. It is empty without samples.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    pub duration: Nanos,
    pub initial_depth: u64,
    pub finished: u64,
    pub requeued: u64,
    pub timed_out: u64,
    /// The result of each sample, oldest first.
    pub limits: Vec<Option<FlowLimit>>,
}

impl Sample {
    /// Returns `None` if a broker has restarted, joined or left since, or if the clock has gone back.
    fn compute_activity(&self, counters: Counters, now: Nanos) -> Option<Activity> {
        (counters.broker_count == self.counters.broker_count).then_some(Activity {
            duration: now.checked_sub(self.time)?,
            initial_depth: self.depth,
            finished: counters.finished.checked_sub(self.counters.finished)?,
            requeued: counters.requeued.checked_sub(self.counters.requeued)?,
            timed_out: counters.timed_out.checked_sub(self.counters.timed_out)?,
            limits: Vec::new(),
        })
    }
}

impl History {
    /// Records `state`, and removes the findings and channels that it lacks.
    pub fn record(&mut self, state: &ClusterState) {
        let diagnosis = diagnose(state, self, Scope::default());
        let keys =
            diagnosis.findings().iter().map(|finding| (finding.code, finding.subject.clone()));
        let add_time = |key| {
            let time = self.start_times.get(&key).copied().unwrap_or(state.now);
            (key, time)
        };
        self.start_times = keys.map(add_time).collect();

        let mut old_samples = std::mem::take(&mut self.samples);
        for (topic, reports) in group_reports(state, |_| true) {
            for (name, channel) in TopicSummary::new(&reports).channels {
                if channel.has_consumer && channel.count_unfinished() > 0 {
                    let key = (topic.to_owned(), name.to_owned());
                    let mut samples = old_samples.remove(&key).unwrap_or_default();
                    add_sample(&mut samples, &channel, state.now);
                    self.samples.insert(key, samples);
                }
            }
        }
    }

    /// Returns since when the recorded states have had a finding with `code` on `subject`.
    pub(crate) fn find_start_time(&self, code: FindingCode, subject: &Subject) -> Option<Nanos> {
        self.start_times.get(&(code, subject.clone())).copied()
    }

    /// Compares the channel `name` of `topic` with its oldest sample.
    pub(crate) fn measure_activity(
        &self,
        (topic, name): (&str, &str),
        channel: &ChannelSummary,
        now: Nanos,
    ) -> Activity {
        let measure = |samples: &VecDeque<Sample>| {
            let activity = samples.front()?.compute_activity(channel.counters, now)?;
            Some(Activity {
                limits: samples.iter().map(|sample| sample.limited_by).collect(),
                ..activity
            })
        };
        self.samples.get(&(topic.to_owned(), name.to_owned())).and_then(measure).unwrap_or_default()
    }
}

fn add_sample(samples: &mut VecDeque<Sample>, channel: &ChannelSummary, now: Nanos) {
    let ChannelSummary { depth, limited_by, counters, .. } = *channel;
    samples.retain(|sample| {
        sample.compute_activity(counters, now).is_some_and(|activity| activity.duration <= WINDOW)
    });
    if samples.back().is_none_or(|last| now - last.time >= SAMPLE_SPACING) {
        samples.push_back(Sample { time: now, depth, limited_by, counters });
    }
}
