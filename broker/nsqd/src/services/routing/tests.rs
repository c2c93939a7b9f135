use AcceptedSenders::{All, FallbackOrHub};
use HandoffTarget::{AnyOtherHub, Only};
use Route::{Direct, DirectFor, DirectWithHandoff, Shutdown, ThroughHub};

use super::*;

const NO_TARGET: HandoffTarget = HandoffTarget::None;
const NO_SENDERS: AcceptedSenders = AcceptedSenders::None;
const FALLBACK_ONLY: AcceptedSenders = FallbackOrHub(None);

const UNCLUSTERED: RoutingContext = RoutingContext {
    role: NodeRole::Unclustered,
    is_awaiting_catalog: false,
    is_decommissioning: false,
    has_stopped_delivery: false,
    is_shutting_down: false,
    fallback_hubs: None,
    target_override: None,
    handoff_age: 900,
};
const SIDECAR: RoutingContext = RoutingContext { role: NodeRole::Sidecar, ..UNCLUSTERED };
const NEW_SIDECAR: RoutingContext = RoutingContext { is_awaiting_catalog: true, ..SIDECAR };
const HUB_1: RoutingContext = RoutingContext { role: NodeRole::Hub { ordinal: 1 }, ..UNCLUSTERED };
const NEW_HUB_1: RoutingContext = RoutingContext { is_awaiting_catalog: true, ..HUB_1 };
const DECOMMISSIONING_HUB_1: RoutingContext = RoutingContext { is_decommissioning: true, ..HUB_1 };

/// `fans_out_locally`, `ingress_target`, `route`, `cursor_target` and `accepted_senders`.
type Expected = (bool, HandoffTarget, Route, HandoffTarget, AcceptedSenders);

fn create_home(hub: u32) -> Option<Home> {
    Some(Home { hub, moving_from: None })
}

fn create_migrating_home(from: u32, to: u32) -> Option<Home> {
    Some(Home { hub: to, moving_from: Some(from) })
}

fn assert_routing(context: RoutingContext, home: Option<Home>, expected: Expected) {
    let (fans_out_locally, ingress_target, route, cursor_target, accepted_senders) = expected;
    let expected = Routing {
        ordinal: context.role.ordinal(),
        fans_out_locally,
        ingress_target,
        route,
        cursor_target,
        accepted_senders,
        is_fallback: false,
    };
    assert_eq!(
        compute_routing(&context, home, false, Acks::Local),
        expected,
        "{context:?}, {home:?}"
    );
}

#[test]
fn topic_without_a_home_is_routed_by_role() {
    for (context, expected) in [
        (UNCLUSTERED, (true, NO_TARGET, Direct, NO_TARGET, All)),
        (SIDECAR, (true, AnyOtherHub, DirectFor(900), AnyOtherHub, FALLBACK_ONLY)),
        (NEW_SIDECAR, (false, AnyOtherHub, DirectFor(900), AnyOtherHub, FALLBACK_ONLY)),
        (HUB_1, (true, Only(1), Direct, NO_TARGET, All)),
        (NEW_HUB_1, (false, NO_TARGET, Direct, NO_TARGET, All)),
        (DECOMMISSIONING_HUB_1, (false, AnyOtherHub, ThroughHub, AnyOtherHub, NO_SENDERS)),
    ] {
        assert_routing(context, None, expected);
    }
}

#[test]
fn acks_and_requires_hub_affect_only_sidecars() {
    for (acks, requires_hub, expected) in [
        (Acks::Fsync, false, (true, DirectFor(900))),
        (Acks::Replicated, false, (true, DirectWithHandoff)),
        (Acks::Hub, false, (true, DirectWithHandoff)),
        (Acks::Hub, true, (false, ThroughHub)),
        (Acks::Local, true, (false, ThroughHub)),
    ] {
        let routing = compute_routing(&SIDECAR, None, requires_hub, acks);
        assert_eq!((routing.fans_out_locally, routing.route), expected);
        assert_eq!((routing.ingress_target, routing.cursor_target), (AnyOtherHub, AnyOtherHub));
        for (context, home) in [(UNCLUSTERED, None), (HUB_1, None), (SIDECAR, create_home(0))] {
            let expected = compute_routing(&context, home, false, Acks::Local);
            assert_eq!(compute_routing(&context, home, requires_hub, acks), expected);
        }
    }
}

#[test]
fn topic_with_a_home_is_delivered_only_there() {
    for (context, home, expected) in [
        (UNCLUSTERED, create_home(0), (true, NO_TARGET, Direct, NO_TARGET, All)),
        (SIDECAR, create_home(0), (false, Only(0), ThroughHub, Only(0), FALLBACK_ONLY)),
        (HUB_1, create_home(0), (false, Only(0), ThroughHub, Only(0), FALLBACK_ONLY)),
        (HUB_1, create_home(1), (true, Only(1), Direct, NO_TARGET, All)),
        (DECOMMISSIONING_HUB_1, create_home(0), (false, Only(0), ThroughHub, Only(0), NO_SENDERS)),
        (DECOMMISSIONING_HUB_1, create_home(1), (true, Only(1), Direct, NO_TARGET, All)),
    ] {
        assert_routing(context, home, expected);
    }
}

#[test]
fn migration_moves_only_the_backlog_of_the_previous_home() {
    for (context, home, expected) in [
        (
            HUB_1,
            create_migrating_home(0, 1),
            (false, NO_TARGET, Direct, NO_TARGET, FallbackOrHub(Some(0))),
        ),
        (
            HUB_1,
            create_migrating_home(1, 0),
            (false, NO_TARGET, ThroughHub, Only(0), FALLBACK_ONLY),
        ),
        (
            HUB_1,
            create_migrating_home(0, 2),
            (false, NO_TARGET, ThroughHub, NO_TARGET, FALLBACK_ONLY),
        ),
        (
            SIDECAR,
            create_migrating_home(0, 1),
            (false, NO_TARGET, ThroughHub, NO_TARGET, FALLBACK_ONLY),
        ),
    ] {
        assert_routing(context, home, expected);
    }
}

#[test]
fn shutdown_hands_off_only_from_sidecars_and_decommissioning_hubs() {
    for (context, home, expected) in [
        (UNCLUSTERED, None, (true, NO_TARGET, Shutdown, NO_TARGET, NO_SENDERS)),
        (HUB_1, None, (true, NO_TARGET, Shutdown, NO_TARGET, NO_SENDERS)),
        (HUB_1, create_home(0), (false, NO_TARGET, Shutdown, NO_TARGET, NO_SENDERS)),
        (DECOMMISSIONING_HUB_1, None, (false, AnyOtherHub, Shutdown, AnyOtherHub, NO_SENDERS)),
        (SIDECAR, None, (true, AnyOtherHub, Shutdown, AnyOtherHub, NO_SENDERS)),
        (SIDECAR, create_home(0), (false, Only(0), Shutdown, Only(0), NO_SENDERS)),
    ] {
        assert_routing(RoutingContext { is_shutting_down: true, ..context }, home, expected);
    }
}

#[test]
fn fallback_hub_replaces_an_unresponsive_or_migrating_home() {
    for (home, (lowest, highest), expected_target, expected_is_fallback) in [
        (create_home(0), (0, 2), Only(2), true),
        (create_home(2), (0, 2), Only(0), true),
        (create_home(0), (0, 0), Only(0), false),
        (create_migrating_home(1, 0), (0, 0), Only(0), true),
        (None, (0, 2), AnyOtherHub, false),
    ] {
        let fallback_hubs = Some(FallbackHubs { lowest, highest });
        let context = RoutingContext { is_shutting_down: true, fallback_hubs, ..SIDECAR };
        let routing = compute_routing(&context, home, false, Acks::Local);
        assert_eq!(
            (routing.ingress_target, routing.cursor_target, routing.is_fallback),
            (expected_target, expected_target, expected_is_fallback),
            "{home:?}, {fallback_hubs:?}"
        );
    }
}
