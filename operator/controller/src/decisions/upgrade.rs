//! Decides how a cluster starts to replicate: its first shard records, and the order of an upgrade
//! from release 0.1.0.

use kube::api::DynamicObject;
use nsq_api::names::ClusterId;
use nsq_catalog::parse_ordinal;

use super::observed_state::ObservedState;

/// The label of a hub pod that supports replication. The pods of release 0.1.0 lack it.
pub const REPLICATING_LABEL: &str = "kube-nsq.dev/replicating";

/// The hubs' StatefulSet, as found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HubTemplate {
    Absent,
    WithoutReplication,
    WithReplication,
}

impl HubTemplate {
    /// Classifies the pod template of `stateful_set`.
    pub fn from_stateful_set(stateful_set: Option<&DynamicObject>) -> Self {
        stateful_set.map_or(
            Self::Absent,
            |object| match object.data["spec"]["template"]["metadata"]["labels"]
                .get(REPLICATING_LABEL)
            {
                Some(_) => Self::WithReplication,
                None => Self::WithoutReplication,
            },
        )
    }
}

/// Whether a hub's volume may store a shard record. An empty set of records would then let a hub
/// start its shard again, without the writes that other replicas have. `claim_names` lists the
/// volume claims in the cluster's namespace.
pub fn may_hubs_have_records(
    id: &ClusterId,
    template: HubTemplate,
    claim_names: &[String],
) -> bool {
    match template {
        HubTemplate::Absent => claim_names.iter().any(|name| {
            parse_ordinal(name).is_some_and(|ordinal| *name == id.hub_claim_name(ordinal))
        }),
        HubTemplate::WithoutReplication => false,
        HubTemplate::WithReplication => true,
    }
}

/// Whether the hubs must keep `template` for now. An upgraded hub leads its shard only once
/// discovery has stored a record for it, whereas the old hubs work with either discovery.
pub fn should_defer_hub_upgrade(template: HubTemplate, observed: &ObservedState) -> bool {
    let is_discovery_updated = (observed.discovery_workload)
        .is_some_and(|workload| workload.updated_count >= Some(workload.replica_count));
    template == HubTemplate::WithoutReplication
        && !(is_discovery_updated && observed.shards().is_some())
}

#[cfg(test)]
mod tests {
    use super::HubTemplate::*;
    use super::*;

    #[test]
    fn records_start_empty_only_if_no_hub_has_replicated() {
        let id = ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() };
        let check = |template, claim_name: &str| {
            may_hubs_have_records(&id, template, &[claim_name.to_owned()])
        };
        assert!(!check(Absent, "nsq-data-other-hub-0"));
        assert!(!check(Absent, "nsq-data-main-hub-1-hub-0"));
        assert!(check(Absent, "nsq-data-main-hub-11"));
        assert!(!check(WithoutReplication, "nsq-data-main-hub-0"));
        assert!(may_hubs_have_records(&id, WithReplication, &[]));
    }

    #[test]
    fn hubs_are_upgraded_only_after_discovery_has_read_the_records() {
        assert!(!should_defer_hub_upgrade(WithoutReplication, &ObservedState::example()));
        let mutations: [fn(&mut ObservedState); _] = [
            |state| state.discovery_workload = None,
            |state| state.discovery_workload.as_mut().unwrap().updated_count = None,
            |state| state.discovery_workload.as_mut().unwrap().updated_count = Some(1),
            |state| state.discovery_report = Default::default(),
            |state| state.convergence_mut().shards.clear(),
            |state| state.convergence_mut().are_records_lost = true,
        ];
        for mutate in mutations {
            let mut observed = ObservedState::example();
            mutate(&mut observed);
            let templates = [WithoutReplication, WithReplication, Absent];
            let is_deferred =
                templates.map(|template| should_defer_hub_upgrade(template, &observed));
            assert_eq!(is_deferred, [true, false, false]);
        }
    }
}
