//! Computes the next revision of a cluster's desired state.

use std::collections::{BTreeMap, BTreeSet};

use nsq_api::NsqCluster;
use nsq_catalog::{DeclaredTopic, DesiredState};
use nsq_discovery::overview::Convergence;

use super::declarations::Declarations;
use super::homes::{HomeAssignment, assign_homes, find_homes_on_removed_hubs, get_highest_ordinal};
use super::resource_set::get_namespace;

/// Returns the desired state that follows `stored`. It takes the topics of `declarations`, and adds
/// their home hubs and the number of hubs to keep. A new revision is at least `now_ns`.
pub fn compute_desired_state(
    cluster: &NsqCluster,
    declarations: &mut Declarations,
    stored: Option<&DesiredState>,
    convergence: Option<&Convergence>,
    now_ns: u64,
) -> DesiredState {
    let (mut topics, is_partial) =
        (std::mem::take(&mut declarations.topics), declarations.is_partial);
    let desired_count = cluster.spec.hubs.replicas.unsigned_abs();
    let current_count = cluster.status.as_ref().map_or(0, |status| status.hubs.unsigned_abs());
    let stored_revision = stored.map(|stored| stored.revision);
    let get_stored_topic = |name: &str| stored?.topics.get(name);
    let is_applied = convergence.map(|convergence| convergence.applied_revision) >= stored_revision;
    let mut member_topics = BTreeSet::new();
    for (name, topic) in &topics {
        let is_member_topic =
            (topic.rights.as_ref()).is_some_and(|rights| rights.owner != get_namespace(cluster));
        member_topics.extend((is_member_topic && topic.needs_home()).then(|| name.clone()));
    }

    let migrated_topics = convergence
        .filter(|convergence| Some(convergence.desired_revision) == stored_revision)
        .map(|convergence| convergence.migrated_topics.clone())
        .unwrap_or_default();
    assign_homes(&mut topics, desired_count, &migrated_topics, |topic| {
        let recorded = declarations.homes.get(topic).copied().unwrap_or_default();
        let current = match get_stored_topic(topic) {
            Some(stored) => stored.home,
            None if stored.is_some_and(|stored| !stored.is_partial) => None,
            // The status may come from a deleted cluster with the same name and more hubs.
            None => recorded
                .current
                .filter(|home| get_highest_ordinal(*home) < desired_count.max(current_count)),
        };
        HomeAssignment { current, is_movable: member_topics.contains(topic), ..recorded }
    });
    // A hub is decommissioned only once neither it nor a higher ordinal is or may be a home hub.
    let hubs = find_homes_on_removed_hubs(&topics, desired_count)
        .map(|(_, ordinal)| ordinal + 1)
        .chain(is_partial.then_some(current_count))
        .fold(desired_count, u32::max);
    let state = DesiredState {
        revision: now_ns,
        hubs,
        replication_factor: cluster.spec.hubs.get_effective_replication_factor(),
        default_acks: None,
        forbids_undeclared_topics: !cluster.spec.auto_create_topics,
        quotas: cluster.resolve_quotas(),
        is_partial,
        topics,
    };
    let mut state = state.with_dead_letter_rights().with_default_acks(cluster.spec.default_acks);
    // A hub receives only the newest revision, so a transfer is repeated until all have applied it.
    for (name, topic) in state.topics.iter_mut().filter(|_| !is_applied) {
        topic.is_transferred |= get_stored_topic(name).is_some_and(|stored| stored.is_transferred);
    }
    assign_revision(stored, state)
}

/// Iterates over what `old` declares and `new` does not: `None` for a topic's settings, and
/// otherwise the name of a channel.
pub fn find_removals<'a>(
    old: &'a BTreeMap<String, DeclaredTopic>,
    new: &'a BTreeMap<String, DeclaredTopic>,
) -> impl Iterator<Item = Option<&'a str>> {
    old.iter().flat_map(|(name, old)| {
        let new = new.get(name);
        let is_removed = old.settings.is_some() && new.is_none_or(|new| new.settings.is_none());
        let channels = (old.channels.keys())
            .filter(move |channel| new.is_none_or(|new| !new.channels.contains_key(*channel)));
        channels.map(|channel| Some(channel.as_str())).chain(is_removed.then_some(None))
    })
}

/// Returns `stored` if the content is unchanged, and otherwise `new` with a higher revision.
fn assign_revision(stored: Option<&DesiredState>, mut new: DesiredState) -> DesiredState {
    if let Some(stored) = stored {
        let next_revision = new.revision.max(stored.revision.saturating_add(1));
        new.revision = stored.revision;
        if new != *stored {
            new.revision = next_revision;
        }
    }
    new
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decisions::parse_yaml;

    #[test]
    fn revision_increases_on_change_even_if_the_clock_does_not() {
        let create_state =
            |revision, hubs| DesiredState { revision, hubs, ..DesiredState::default() };
        assert_eq!(
            assign_revision(Some(&create_state(10, 2)), create_state(20, 2)),
            create_state(10, 2)
        );
        assert_eq!(
            assign_revision(Some(&create_state(10, 2)), create_state(20, 3)),
            create_state(20, 3)
        );
        assert_eq!(
            assign_revision(Some(&create_state(10, 2)), create_state(5, 3)),
            create_state(11, 3)
        );
    }

    #[test]
    fn detects_each_kind_of_removal() {
        let old = parse_yaml("t: {settings: {}, channels: {c: {}}}");
        for (new, expected) in [
            ("{}", &[Some("c"), None][..]),
            ("t: {channels: {c: {}}}", &[None]),
            ("t: {settings: {}}", &[Some("c")]),
            ("t: {settings: {acks: Hub}, channels: {c: {}, d: {}}}", &[]),
        ] {
            assert_eq!(Vec::from_iter(find_removals(&old, &parse_yaml(new))), expected, "{new}");
        }
    }

    /// Computes the state of a two-hub cluster whose only Topic is `t`, with `topic_status`.
    fn compute_state(
        topic_status: &str,
        topics_yaml: &str,
        stored_yaml: &str,
        convergence: Option<&Convergence>,
    ) -> DesiredState {
        let cluster = parse_yaml("{metadata: {name: main}, spec: {}}");
        let topic = parse_yaml(&format!(
            "{{metadata: {{name: t}}, spec: {{cluster: main}}, status: {topic_status}}}"
        ));
        let mut declarations = Declarations {
            topics: parse_yaml(topics_yaml),
            homes: [("t".to_owned(), HomeAssignment::from_topic(&topic))].into(),
            ..Declarations::default()
        };
        let stored: Option<_> = parse_yaml(stored_yaml);
        compute_desired_state(&cluster, &mut declarations, stored.as_ref(), convergence, 100)
    }

    #[test]
    fn state_of_the_release_gets_the_defaults_in_a_new_revision() {
        let stored = "{revision: 7, hubs: 2, topics: {t: {settings: {acks: Local}}}}";
        let topics_yaml = "{t: {settings: {acks: Local}}, u: {settings: {}}}";
        let expected = "{revision: 100, hubs: 2, replicationFactor: 2, defaultAcks: Hub, \
                        topics: {t: {settings: {acks: Local}}, u: {settings: {acks: Hub}}}}";
        assert_eq!(compute_state("{}", topics_yaml, stored, None), parse_yaml(expected));
    }

    #[test]
    fn change_of_a_cluster_setting_alone_increases_the_revision() {
        for (settings, expected_revision) in [
            ("replicationFactor: 2, defaultAcks: Hub", 7),
            ("replicationFactor: 1, defaultAcks: Hub", 100),
            ("replicationFactor: 2, defaultAcks: Local", 100),
        ] {
            let stored = format!("{{revision: 7, hubs: 2, {settings}, topics: {{}}}}");
            assert_eq!(compute_state("{}", "{}", &stored, None).revision, expected_revision);
        }
    }

    const ORDERED_TOPIC: &str = "t: {channels: {c: {ordering: {}}}}";

    #[test]
    fn hub_is_kept_until_its_migration_is_confirmed_at_the_stored_revision() {
        let stored = "{revision: 7, hubs: 3, topics: {t: {home: {hub: 0, movingFrom: 2}}}}";
        for (desired_revision, expected_hub_count) in [(6, 3), (7, 2)] {
            let migrated_topics = ["t".to_owned()].into();
            let convergence =
                Convergence { desired_revision, migrated_topics, ..Default::default() };
            assert_eq!(
                compute_state("{}", ORDERED_TOPIC, stored, Some(&convergence)).hubs,
                expected_hub_count
            );
        }
    }

    #[test]
    fn home_is_restored_from_the_topic_status_if_that_hub_exists() {
        for (status, expected_hub) in [("{homeHub: 1}", 1), ("{homeHub: 5}", 0)] {
            let state = compute_state(status, ORDERED_TOPIC, "null", None);
            assert_eq!((state.topics["t"].home.unwrap().hub, state.hubs), (expected_hub, 2));
        }
    }

    #[test]
    fn scale_down_moves_the_home_of_a_member_topic() {
        let stored = "{revision: 7, hubs: 3, topics: {t: {home: {hub: 2}}}}";
        let topics_yaml = "t: {rights: {owner: shop}, channels: {c: {ordering: {}}}}";
        for (topics_yaml, expected) in
            [(topics_yaml, "{hub: 0, movingFrom: 2}"), (ORDERED_TOPIC, "hub: 2")]
        {
            let state = compute_state("{}", topics_yaml, stored, None);
            assert_eq!((state.topics["t"].home, state.hubs), (parse_yaml(expected), 3));
        }
    }

    #[test]
    fn transfer_is_repeated_until_every_broker_has_applied_it() {
        let stored = "{revision: 7, hubs: 2, topics: {t: {settings: {}, transferred: true}}}";
        for (applied_revision, expected) in [(6, true), (7, false)] {
            let convergence = Convergence { applied_revision, ..Default::default() };
            let state = compute_state("{}", "t: {settings: {}}", stored, Some(&convergence));
            assert_eq!(state.topics["t"].is_transferred, expected);
        }
    }
}
