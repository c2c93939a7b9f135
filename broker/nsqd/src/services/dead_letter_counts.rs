//! Attributes the messages of dead-letter topics to the channels in which they failed.

use std::collections::HashMap;

use nsq_catalog::CatalogKey;
use nsq_peer::TopicReport;
use nsq_queue::Topic;

use super::{CatalogService, TopicRegistry};

/// Sets `dead_letters` in the channels of `reports`, which must be sorted by name.
pub fn add_dead_letter_counts(
    reports: &mut [TopicReport],
    catalog: &CatalogService,
    topics: &TopicRegistry,
) {
    let mut origin_counts = HashMap::new();
    for topic_index in 0..reports.len() {
        for channel_index in 0..reports[topic_index].channels.len() {
            let topic = &reports[topic_index].name;
            let channel = &reports[topic_index].channels[channel_index].name;
            let settings = catalog.read(|catalog| {
                let entry = catalog.get(&CatalogKey::for_channel(topic, channel))?;
                entry.channel_settings()?.dead_letter.clone()
            });
            let Some(settings) = settings else { continue };
            let target = settings.resolve_topic_name(topic, channel);
            let Ok(target_index) = reports.binary_search_by(|report| report.name.cmp(&target))
            else {
                continue;
            };
            let mut count = count_unfinished(&reports[target_index]);
            // Only a topic that is named explicitly can be shared, and so needs a scan.
            if settings.topic.is_some() {
                let counts = origin_counts.entry(target_index).or_insert_with(|| {
                    let handle = topics.get(&target);
                    handle
                        .and_then(|handle| handle.with_topic(Topic::count_dead_letters))
                        .unwrap_or_default()
                });
                count = count.min(*counts.get(&(topic.clone(), channel.clone())).unwrap_or(&0));
            }
            reports[topic_index].channels[channel_index].dead_letters = count;
        }
    }
}

/// Counts the messages of `topic` that its slowest channel has yet to finish.
fn count_unfinished(topic: &TopicReport) -> u64 {
    let counts =
        topic.channels.iter().map(|channel| channel.depth + channel.in_flight + channel.deferred);
    topic.depth + counts.max().unwrap_or(0)
}
