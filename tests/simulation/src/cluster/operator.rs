//! What the operator and Kubernetes do: pods, scaling, and the homes of topics.

use nsq_catalog::{DesiredState, Home};
use nsq_peer::{HubLocation, Report};

use super::Cluster;
use crate::node::Node;
use crate::process::TICK;
use crate::shared_state::ORDERED_TOPIC;

impl Cluster {
    /// Starts `node` in a new pod. Each hub has a node of its own.
    pub fn create_pod(&mut self, node: Node) {
        if let Node::Hub(ordinal) = node {
            let location = HubLocation {
                pod_uid: format!("{:x}", self.rng.u64(..)),
                node: node.to_string(),
                volume_uid: self.get_volume_uid(node),
                volume_bytes: None,
            };
            self.shared.api.send_modify(|api| _ = api.hubs.insert(ordinal, location));
        }
        self.start_process(node);
    }

    /// Returns the UID of the claim of `node`.
    pub(super) fn get_volume_uid(&mut self, node: Node) -> String {
        format!("{:x}", self.get_or_create_volume(node).claim_uid)
    }

    /// Sends SIGTERM and waits for the exit. A sidecar's disk is deleted with its pod.
    pub fn delete_pod(&mut self, node: Node) {
        tracing::info!(%node, "deleting a pod");
        self.paused_nodes.remove(&node);
        self.brokers.get(&node).inspect(|broker| broker.terminate());
        while self.brokers.get(&node).is_some_and(|broker| !broker.has_exited()) {
            self.run_for(TICK);
        }
        tracing::info!(%node, "a pod has ended");
        self.remove_process(node);
        if matches!(node, Node::Sidecar(_)) {
            self.volumes.remove(&node);
        }
    }

    /// Replaces the pod of `node`, and waits until it is ready.
    pub fn replace_pod(&mut self, node: Node) {
        self.delete_pod(node);
        self.run_for_random_duration();
        self.create_pod(node);
        self.run_until("a new pod to be ready", |cluster| cluster.brokers[&node].is_ready());
    }

    /// Sets the desired counts, and creates the missing pods.
    pub fn scale_hubs(&mut self, hub_count: u32, replication_factor: u32) {
        tracing::info!(hub_count, replication_factor, "scaling");
        self.update_desired_state(|state| {
            (state.hubs, state.replication_factor) = (hub_count, replication_factor)
        });
        let existing_hubs = self.list_hubs();
        let missing_hubs = (0..hub_count).map(Node::Hub).filter(|hub| !existing_hubs.contains(hub));
        missing_hubs.for_each(|hub| self.create_pod(hub));
    }

    /// Deletes the pods beyond the desired count once they are drained. Their volumes are retained.
    pub fn remove_surplus_hubs(&mut self) {
        let hub_count = self.shared.api.borrow().desired_state.hubs;
        for ordinal in (hub_count..self.list_hubs().len() as u32).rev() {
            let hub = Node::Hub(ordinal);
            self.run_until("a surplus hub to be drained", |cluster| {
                let report = cluster.create_report(hub).unwrap();
                cluster.are_shards_healthy()
                    && report.iter_brokers().all(|broker| broker.unfinished == 0)
            });
            self.delete_pod(hub);
            self.shared.api.send_modify(|api| _ = api.hubs.remove(&ordinal));
        }
    }

    /// Returns the home of the ordered topic.
    pub fn get_home(&self) -> Home {
        self.shared.api.borrow().desired_state.topics[ORDERED_TOPIC].home.unwrap()
    }

    /// Changes the home of the ordered topic.
    pub fn set_home(&mut self, home: Home) {
        tracing::info!(?home, "setting the home");
        self.update_desired_state(|state| {
            state.topics.get_mut(ORDERED_TOPIC).unwrap().home = Some(home)
        });
    }

    /// Completes a home migration once the previous home reports no unmigrated messages.
    pub fn finish_home_migration(&mut self) {
        let Home { hub, moving_from: Some(previous_shard) } = self.get_home() else { return };
        let revision = self.shared.api.borrow().desired_state.revision;
        let has_migrated = |report: &Report| {
            (report.shard, report.revision) == (Some(previous_shard), revision)
                && report.topics.iter().all(|topic| topic.unmigrated_count == 0)
        };
        self.run_until("the home migration", |cluster| {
            let leader = cluster
                .shared
                .api
                .borrow()
                .records
                .get(&previous_shard)
                .map(|record| record.leader);
            let report = leader.and_then(|leader| cluster.create_report(Node::Hub(leader)));
            report.is_some_and(|report| report.iter_brokers().any(has_migrated))
        });
        self.set_home(Home { hub, moving_from: None });
    }

    fn update_desired_state(&mut self, change: impl FnOnce(&mut DesiredState)) {
        self.shared.api.send_modify(|api| {
            api.desired_state.revision += 1;
            change(&mut api.desired_state);
        });
    }
}
