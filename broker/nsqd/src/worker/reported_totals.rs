use nsq_peer::Totals;

/// A topic's message counts as reported by sidecars to hubs, which outlive them.
///
/// On a sidecar it holds the counts that were sent. On a hub it holds the sum of those received.
#[derive(Debug, Default)]
pub(super) struct ReportedTotals(Totals);

impl ReportedTotals {
    /// The reported number of published messages.
    pub fn published_count(&self) -> u64 {
        self.0.published
    }

    /// The reported number of messages finished in `channel`.
    pub fn finished_count(&self, channel: &str) -> u64 {
        get_finished_count(&self.0, channel)
    }

    /// On a sidecar, returns the increase from the last call to `current`, if there is any.
    pub fn take_delta(&mut self, current: Totals) -> Option<Totals> {
        let previous = std::mem::replace(&mut self.0, current);
        let finished = self.0.finished.iter().filter_map(|(channel, &count)| {
            // A lower count belongs to a new channel with the same name.
            let delta = count.checked_sub(get_finished_count(&previous, channel)).unwrap_or(count);
            (delta > 0).then(|| (channel.clone(), delta))
        });
        let published = self.0.published - previous.published;
        Some(Totals { published, finished: finished.collect() })
            .filter(|delta| *delta != Totals::default())
    }

    /// On a hub, adds a sidecar's `delta`. Only the counts of `channels` are retained.
    pub fn add_delta(&mut self, delta: &Totals, channels: impl Iterator<Item = String>) {
        let finished = channels.map(|channel| {
            let count = get_finished_count(&self.0, &channel)
                .wrapping_add(get_finished_count(delta, &channel));
            (channel, count)
        });
        let published = self.0.published.wrapping_add(delta.published);
        self.0 = Totals { published, finished: finished.collect() };
    }
}

fn get_finished_count(totals: &Totals, channel: &str) -> u64 {
    totals.finished.get(channel).copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_totals(published: u64, finished: &[(&str, u64)]) -> Totals {
        let finished = finished.iter().map(|&(channel, count)| (channel.to_owned(), count));
        Totals { published, finished: finished.collect() }
    }

    #[test]
    fn sidecar_reports_each_increase_once() {
        let mut reported = ReportedTotals::default();
        let initial = create_totals(9, &[("a", 5), ("b", 5), ("recreated", 5)]);
        assert_eq!(reported.take_delta(initial.clone()), Some(initial.clone()));
        assert_eq!(reported.take_delta(initial), None);
        assert_eq!(
            reported.take_delta(create_totals(10, &[("a", 5), ("b", 8), ("recreated", 2)])),
            Some(create_totals(1, &[("b", 3), ("recreated", 2)]))
        );
    }

    #[test]
    fn hub_sums_the_deltas_of_existing_channels() {
        let mut reported = ReportedTotals::default();
        for _ in 0..2 {
            let delta = create_totals(3, &[("a", 2), ("deleted", 1)]);
            reported.add_delta(&delta, ["a".to_owned()].into_iter());
        }
        assert_eq!(reported.0, create_totals(6, &[("a", 4)]));
    }
}
