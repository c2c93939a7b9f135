use super::*;
use crate::decisions::in_sync_replicas::create_shards;

/// Returns `"{reason}: {message}"` for `layouts`, whose hubs with a replica are reachable.
fn evaluate(layouts: &[&str], mutate: fn(&mut Convergence)) -> String {
    let id = ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() };
    let mut convergence = Convergence { shards: create_shards(layouts), ..Default::default() };
    // Version 1 is that of a shard that is starting.
    convergence.shards.iter_mut().for_each(|shard| shard.version *= 2);
    let replicas = convergence.shards.iter().flat_map(|shard| &shard.replicas);
    convergence.serving_hubs = replicas.map(|replica| id.hub_pod_name(replica.hub)).collect();
    convergence.replicating_hubs = convergence.serving_hubs.clone();
    mutate(&mut convergence);
    evaluate_replicated(&id, Some(&convergence)).to_string()
}

#[test]
fn condition_names_the_most_severe_problem() {
    let cases: [(&[&str], &str); _] = [
        (&[], "NotReported"),
        (&["LS", "SL"], "InSync"),
        (&["L", "."], "InSync"),
        (
            &["LS", "Lc"],
            "Degraded: shard 1 is serving with fewer than 2 in-sync replicas; main-hub-1 is \
             catching up",
        ),
        (&["L?", "S?"], "LeaderPending: an in-sync replica is taking over shard 1"),
        (&["L-", "--"], "LeaderPending: waiting for main-hub-1 to start shard 1"),
        (
            &["Lc", "fL"],
            "ReplicaFailed: the replica of shard 1 on main-hub-0 has failed: the volume",
        ),
        (&["Lf-", "c-?"], "NoLeader: shard 1"),
    ];
    for (layouts, expected) in cases {
        let actual = evaluate(layouts, |_| {});
        assert!(actual.starts_with(expected), "{layouts:?}: {actual}");
    }
}

#[test]
fn lost_records_and_a_lost_quorum_have_their_own_reasons() {
    let actual = evaluate(&["LS"], |convergence| convergence.are_records_lost = true);
    assert!(
        actual.starts_with("RecordsLost: discovery rebuilds ConfigMap main-shards"),
        "{actual}"
    );
    let actual = evaluate(&["L?-"], |convergence| convergence.shards[0].has_quorum = false);
    assert!(actual.starts_with("NoQuorum: shard 0 commits no writes"), "{actual}");
}

#[test]
fn promotion_is_suggested_for_the_newest_replica() {
    let actual = evaluate(&["?cc"], |convergence| {
        convergence.shards[0].replicas[0].last_in_sync_time = Some(5);
    });
    assert!(
        actual.ends_with("nsqctl -n shop --cluster main promote --shard 0 --hub 1"),
        "{actual}"
    );
    assert!(evaluate(&["?"], |_| {}).ends_with("they were on main-hub-0"));
}

#[test]
fn first_start_suggests_no_promotion() {
    let actual = evaluate(&["?c"], |convergence| convergence.shards[0].version = 1);
    assert!(actual.starts_with("LeaderPending: waiting for main-hub-0 to start"), "{actual}");
    assert!(!evaluate(&["??c"], |_| {}).contains("promote"));
}

#[test]
fn promotion_is_suggested_after_an_in_sync_hub_has_lost_its_volume() {
    let actual = evaluate(&["?c"], |convergence| {
        let shard = &mut convergence.shards[0];
        (shard.version, shard.replicas[0].hub) = (1, 0);
    });
    assert!(actual.ends_with("promote --shard 0 --hub 0"), "{actual}");
}

#[test]
fn replacing_a_node_is_mentioned_only_if_other_hubs_lead_its_shards() {
    let actual = evaluate(&["L-", "L-"], |_| {});
    assert!(actual.contains("Replace a lost node") && !actual.contains("delete"), "{actual}");
    for layouts in [["L-", "c?"], ["L-", "--"]] {
        assert!(!evaluate(&layouts, |_| {}).contains("lost node"), "{layouts:?}");
    }
}

#[test]
fn hub_without_replication_degrades_the_cluster() {
    let actual = evaluate(&["--", "-L"], |convergence| {
        convergence.shards[0].live_leader = Some(0);
        convergence.serving_hubs.insert("main-hub-0".to_owned());
    });
    assert!(actual.ends_with("main-hub-0 replicates once it is upgraded"), "{actual}");
}

#[test]
fn shard_is_available_during_a_change_of_leader() {
    for (layout, is_available) in [("L-", true), ("?S", true), ("?c", false), ("--", false)] {
        assert_eq!(find_unavailable_shard(&create_shards(&[layout])).is_none(), is_available);
    }
}
