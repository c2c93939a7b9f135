//! Selects the one reason why a channel's consumers do not keep up.
//!
//! The rules measure over the history's window, and a reason that is current has a lower threshold
//! (hysteresis), so that it does not change from one diagnosis to the next.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use nsq_peer::{HungConsumer, Nanos};
use nsq_settings::FlowLimit;

use super::LAG_THRESHOLD;
use super::channels::ChannelContext;
use crate::history::Activity;
use crate::text::truncate_text;
use crate::{Finding, FindingCode, format_count, format_duration};

impl ChannelContext<'_> {
    /// Returns the reason, if there is one. `is_blocked` says that a blocked key explains any lag.
    pub(super) fn describe_consumers(&self, is_blocked: bool) -> Option<Finding> {
        let Self { context, channel, .. } = self;
        if !channel.has_consumer {
            return Some(self.describe_absence());
        }
        let hung_finding = self.describe_hung_consumer();
        if hung_finding.is_some() || is_blocked || channel.count_unfinished() == 0 {
            return hung_finding;
        }
        let names = (self.topic, self.name);
        let activity = context.history.measure_activity(names, channel, context.state.now);
        let (limit, lag_start) = (self.find_limit(&activity), self.find_lag_start());
        self.describe_failures(&activity, limit.is_some() || lag_start.is_some())
            .or_else(|| self.describe_unready(&activity))
            .or_else(|| Some(self.describe_limit(limit?)))
            .or_else(|| Some(self.describe_lag(&activity, lag_start?)))
    }

    /// Returns what to divide a threshold by: 2 if the channel currently has one of `codes`, or else 1.
    fn get_hysteresis(&self, codes: &[FindingCode]) -> u64 {
        let (history, subject) = (self.context.history, self.to_subject());
        1 + u64::from(codes.iter().any(|code| history.find_start_time(*code, &subject).is_some()))
    }

    /// Returns the limit that was reached in at least half of the samples.
    fn find_limit(&self, activity: &Activity) -> Option<FlowLimit> {
        let samples = || activity.limits.iter().chain([&self.channel.limited_by]);
        let limit = *samples().flatten().next_back().filter(|_| self.channel.depth > 0)?;
        let factor = self.get_hysteresis(&[FindingCode::RateLimited, FindingCode::InFlightLimited]);
        (2 * factor as usize * samples().flatten().count() >= samples().count()).then_some(limit)
    }

    /// Returns since when a message has been due, if that is too long.
    fn find_lag_start(&self) -> Option<Nanos> {
        let sort_window =
            self.settings.and_then(|settings| settings.ordering.as_ref()?.window.as_ref());
        let since =
            self.channel.due_since?.saturating_add(sort_window.map_or(0, |window| window.nanos()));
        let factor =
            self.get_hysteresis(&[FindingCode::ConsumersSlow, FindingCode::ConsumersFailing]);
        (self.context.state.now.saturating_sub(since) > LAG_THRESHOLD / factor).then_some(since)
    }

    fn describe_absence(&self) -> Finding {
        let fix = "Start a consumer. If none is expected, delete its Channel if it has one, and the \
                   channel with its messages.";
        Finding::new(FindingCode::NoConsumer, self.format_problem("has no consumer"), fix)
            .with_command(self.build_command(&["delete"]))
            .demote_if(self.channel.depth == 0 && self.channel.in_flight == 0)
    }

    fn describe_hung_consumer(&self) -> Option<Finding> {
        // A consumer has one connection to each broker.
        let mut consumers = BTreeMap::<_, HungConsumer>::new();
        for &connection in &self.channel.hung_consumers {
            let key = (&connection.hostname, &connection.client_id);
            let total =
                consumers.entry(key).or_insert(HungConsumer { in_flight: 0, ..connection.clone() });
            total.in_flight = total.in_flight.saturating_add(connection.in_flight);
            total.since = total.since.min(connection.since);
        }
        let busiest = consumers.values().min_by_key(|consumer| Reverse(consumer.in_flight))?;
        let mut problem = format!(
            "the consumer {:?} on the host {:?} ({}) holds {} of the {} of the channel {}/{} in \
             flight, and has sent no FIN or REQ for {}",
            truncate_text(&busiest.client_id),
            truncate_text(&busiest.hostname),
            busiest.address.ip(),
            busiest.in_flight,
            format_count(self.channel.count_unfinished().max(busiest.in_flight), "message"),
            self.topic,
            self.name,
            format_duration(self.context.state.now.saturating_sub(busiest.since)),
        );
        if consumers.len() > 1 {
            problem +=
                &format!("; also hung: {}", format_count(consumers.len() as u64 - 1, "consumer"));
        }
        let fix = "Restart that consumer. Its messages are requeued when it disconnects.";
        let finding =
            Finding::new(FindingCode::ConsumerHung, problem, fix).with_since(Some(busiest.since));
        Some(finding.with_command(self.build_command(&["peek", "--state", "in_flight"])))
    }

    fn describe_failures(&self, activity: &Activity, is_behind: bool) -> Option<Finding> {
        let Activity { duration, finished, requeued, timed_out, .. } = *activity;
        let is_looping = finished == 0 && self.channel.deferred == 0 && duration > LAG_THRESHOLD;
        let factor = self.get_hysteresis(&[FindingCode::ConsumersFailing]);
        ((is_behind || is_looping) && factor * (requeued + timed_out) > finished).then(|| {
            let problem = format!(
                "{}; in the last {}, {requeued} were requeued, {timed_out} timed out and {finished} \
                 were finished",
                self.format_problem("has consumers that fail most deliveries"),
                format_duration(duration),
            );
            let fix = "Read their logs. A REQ means that the handler fails, and a timeout that it \
                       needs TOUCH or a longer msg_timeout.";
            Finding::new(FindingCode::ConsumersFailing, problem, fix)
                .with_command(self.build_command(&["peek"]))
        })
    }

    fn describe_unready(&self, activity: &Activity) -> Option<Finding> {
        let channel = self.channel;
        let is_idle = channel.in_flight == 0 && activity.finished == 0;
        (!channel.has_ready_consumer && channel.depth > 0 && is_idle).then(|| {
            let problem = self.format_problem("has only consumers at RDY 0");
            let fix = "They may be backing off after failures: read their logs.";
            Finding::new(FindingCode::ConsumersNotReady, problem, fix)
        })
    }

    fn describe_limit(&self, limit: FlowLimit) -> Finding {
        let (code, condition, value, fix) = match limit {
            FlowLimit::RateLimit => (
                FindingCode::RateLimited,
                "delivers as fast as its rateLimit allows",
                (self.settings.and_then(|settings| settings.rate_limit.as_ref()))
                    .map(|limit| format!(" ({} per second)", f64::from(limit.messages_per_second))),
                "None is needed. To deliver faster, raise spec.rateLimit.messagesPerSecond.",
            ),
            FlowLimit::MaxInFlight => (
                FindingCode::InFlightLimited,
                "has as many messages in flight as its maxInFlight allows",
                self.settings
                    .and_then(|settings| settings.max_in_flight)
                    .map(|count| format!(" ({count})")),
                "None is needed if consumers finish them. To deliver more, raise spec.maxInFlight.",
            ),
        };
        Finding::new(
            code,
            self.format_problem(&format!("{condition}{}", value.unwrap_or_default())),
            fix,
        )
    }

    fn describe_lag(&self, activity: &Activity, since: Nanos) -> Finding {
        let mut problem = self.format_problem("is behind");
        if activity.duration > 0 {
            problem += &format!(
                "; in the last {}, its consumers finished {}, and its depth went from {} to {}",
                format_duration(activity.duration),
                activity.finished,
                activity.initial_depth,
                self.channel.depth,
            );
        }
        let fix = "Add consumers, raise their max_in_flight, or make their handler faster.";
        Finding::new(FindingCode::ConsumersSlow, problem, fix).with_since(Some(since))
    }
}
