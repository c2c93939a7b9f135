use crate::{CursorId, INGRESS_CURSOR, Nanos};

/// A broker's role for a topic. The default is that of a standalone broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    /// This broker's ordinal, if it is a hub.
    pub ordinal: Option<u32>,
    /// Whether new messages go to the channels here. If not, they wait in the ingress cursor.
    pub fans_out_locally: bool,
    /// The hubs to which the ingress cursor is handed off.
    pub ingress_target: HandoffTarget,
    /// When the other cursors are handed off.
    pub route: Route,
    /// The hubs to which the other cursors are handed off.
    pub cursor_target: HandoffTarget,
    /// The senders whose handoffs this broker accepts.
    pub accepted_senders: AcceptedSenders,
    /// This broker is shutting down, and the topic's home hub has not accepted its messages.
    pub is_fallback: bool,
}

impl Default for Routing {
    fn default() -> Self {
        Self {
            ordinal: None,
            fans_out_locally: true,
            ingress_target: HandoffTarget::None,
            route: Route::Direct,
            cursor_target: HandoffTarget::None,
            accepted_senders: AcceptedSenders::All,
            is_fallback: false,
        }
    }
}

impl Routing {
    /// Returns the hubs to which the cursor `id` is handed off.
    pub(crate) fn get_target(&self, id: CursorId) -> HandoffTarget {
        if id == INGRESS_CURSOR { self.ingress_target } else { self.cursor_target }
    }

    /// Whether `target` includes the hub with the ordinal `hub`.
    pub(crate) fn is_in_target(&self, hub: u32, target: HandoffTarget) -> bool {
        match target {
            HandoffTarget::None => false,
            HandoffTarget::Only(ordinal) => ordinal == hub,
            HandoffTarget::AnyOtherHub => self.ordinal != Some(hub),
        }
    }

    /// Whether a handoff is accepted. `sender` is the sender's ordinal, if it is a hub.
    pub(crate) fn accepts_handoff(&self, sender: Option<u32>, is_fallback: bool) -> bool {
        match self.accepted_senders {
            AcceptedSenders::None => false,
            AcceptedSenders::FallbackOrHub(hub) => is_fallback || (hub.is_some() && hub == sender),
            AcceptedSenders::All => true,
        }
    }
}

/// How the messages in a broker's channels reach consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// They stay on this broker until they are finished.
    Direct,
    /// They are handed off if no client is ready, or once they reach this age.
    DirectFor(Nanos),
    /// All are handed off at once, and those that a client can receive are delivered meanwhile. It is
    /// like [`Self::ThroughHub`] in a channel none of whose hubs accepts direct deliveries.
    DirectWithHandoff,
    /// All are handed off. Local clients receive them by prefetch.
    ThroughHub,
    /// The process is shutting down, and delivers nothing more.
    Shutdown,
}

impl Route {
    /// Whether all messages are handed off at once, including those in flight to clients.
    pub(crate) fn hands_off_all(self) -> bool {
        !matches!(self, Self::Direct | Self::DirectFor(_))
    }
}

/// The hubs to which a cursor's messages may be handed off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoffTarget {
    /// No hub.
    None,
    /// Only the hub with this ordinal, in order, even while it is unavailable.
    Only(u32),
    /// The first hub whose link polls, among those with the highest [`crate::LinkPriority`] that
    /// accept batches. It is never this broker itself.
    AnyOtherHub,
}

/// The senders whose handoffs a hub accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcceptedSenders {
    /// No sender.
    None,
    /// Senders that set [`Routing::is_fallback`], and the hub with this ordinal.
    FallbackOrHub(Option<u32>),
    /// Every sender.
    All,
}
