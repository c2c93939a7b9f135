//! The reasons why consumers do not keep up.

use nsq_diagnosis::FindingCode;
use nsq_peer::HungConsumer;
use nsq_settings::FlowLimit;

use crate::fixture::*;

/// Applies `update` before each of 120 samples, and returns the sequence of distinct results.
fn trace_codes(update: impl Fn(&mut ChannelReport, u64, u64)) -> Vec<Vec<FindingCode>> {
    let mut cluster = Cluster::with_channel(create_channel("billing", 300));
    let mut results = Vec::from_iter((0..120).map(|step| {
        let now = cluster.now;
        cluster.channel_mut().due_since = Some(now - 90 * SECOND);
        update(cluster.channel_mut(), step, now);
        let codes = cluster.list_codes();
        cluster.record_sample();
        codes
    }));
    results.dedup();
    results
}

#[test]
fn hung_consumer_is_named_once_for_all_of_its_connections() {
    let create_topics = |in_flight, port, hung_in_flight| {
        let consumer = HungConsumer {
            client_id: "billing-7".to_owned(),
            hostname: "billing-7.shop".to_owned(),
            address: ([10, 0, 0, 9], port).into(),
            in_flight: hung_in_flight,
            since: START - 45 * SECOND,
        };
        let hung_consumers = vec![consumer];
        let channel = ChannelReport { in_flight, hung_consumers, ..create_channel("billing", 0) };
        vec![create_topic("orders", vec![channel])]
    };
    // The sidecar has prefetched 15 of the hub's messages.
    let mut cluster = Cluster::new(create_topics(40, 1, 25));
    cluster.reports.push(create_sidecar("app", create_topics(0, 2, 15)));
    let finding = get_only(&cluster.list_findings());
    assert_eq!(
        finding.problem,
        "the consumer \"billing-7\" on the host \"billing-7.shop\" (10.0.0.9) holds 40 of the 40 \
         messages of the channel orders/billing in flight, and has sent no FIN or REQ for 45s"
    );
    assert_eq!((finding.code, finding.since), (ConsumerHung, Some(START - 45 * SECOND)));
}

#[test]
fn steady_slow_consumer_has_one_steady_reason() {
    let codes = trace_codes(|channel, step, now| {
        // It finishes nothing in two of three samples, and is sometimes at RDY 0 or requeues one.
        (channel.finished, channel.requeued) = (step.div_ceil(3), step / 10);
        (channel.in_flight, channel.unready_consumers) = (step % 2, u32::from(step % 4 == 2));
        // The depth rises and falls, and the age crosses the threshold in both directions.
        channel.depth = 300 + step % 7;
        channel.due_since = Some(now - (65 - step % 3 * 5) * SECOND);
    });
    assert_eq!(codes, [[ConsumersSlow]]);
}

#[test]
fn lag_ends_when_the_consumers_have_caught_up() {
    let codes = trace_codes(|channel, step, now| {
        (channel.finished, channel.due_since) = (step, Some(now - (120 - step) * SECOND));
    });
    assert_eq!(codes, [&[ConsumersSlow][..], &[]]);
}

#[test]
fn consumers_that_fail_about_half_of_the_deliveries_stay_failing() {
    let codes = trace_codes(|channel, step, _| {
        (channel.requeued, channel.finished) = (step.div_ceil(4) * 40, step * 10);
    });
    assert_eq!(codes, [[ConsumersSlow], [ConsumersFailing]]);
}

#[test]
fn limit_is_a_note_unless_most_deliveries_fail() {
    for (timeouts_per_sample, expected) in
        [(0, &[[RateLimited]][..]), (9, &[[RateLimited], [ConsumersFailing]])]
    {
        let codes = trace_codes(|channel, step, _| {
            channel.limited_by = (step % 5 != 4).then_some(FlowLimit::RateLimit);
            (channel.finished, channel.timed_out) = (step, step * timeouts_per_sample);
        });
        assert_eq!(codes, expected);
    }
}

#[test]
fn delay_and_sort_window_are_not_lag() {
    let (next_due_time, due_since) = (Some(START + SECOND), Some(START - 200 * SECOND));
    let channel = ChannelReport { deferred: 4, next_due_time, due_since, ..create_channel("c", 5) };
    let mut cluster = Cluster::with_channel(channel);
    cluster.declare_channel(
        "orders",
        "c",
        json!({ "ordering": { "sortBy": "/n", "window": "5m" } }),
    );
    let finding = get_only(&cluster.list_findings());
    assert_eq!((finding.code, finding.severity), (MessagesDeferred, Severity::Note));
}

#[test]
fn consumers_are_unready_only_if_every_connection_is() {
    let mut cluster =
        Cluster::with_channel(ChannelReport { unready_consumers: 1, ..create_channel("c", 5) });
    assert_eq!(cluster.list_codes(), [ConsumersNotReady]);
    cluster
        .reports
        .push(create_sidecar("app", vec![create_topic("orders", vec![create_channel("c", 0)])]));
    assert_eq!(cluster.list_codes(), []);
}

#[test]
fn hub_that_rejoins_with_old_failures_does_not_change_the_reason() {
    let due_since = Some(START - 90 * SECOND);
    let mut cluster = Cluster::with_channel(ChannelReport { due_since, ..create_channel("c", 5) });
    cluster.record_sample();
    let channel = ChannelReport { requeued: 1000, ..create_channel("c", 0) };
    cluster.reports.push(create_hub(1, vec![create_topic("orders", vec![channel])]));
    assert_eq!(cluster.list_codes(), [ConsumersSlow]);
}
