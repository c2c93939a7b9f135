use tokio::sync::watch;

/// Wakes the tasks that mirror the broker's state, such as links and nsqlookupd registrations.
///
/// It signals a change to the catalog, to the set of open topics, or to which channels have
/// clients. Clones share their subscribers.
#[derive(Clone, Debug, Default)]
pub struct ChangeNotifier(watch::Sender<()>);

impl ChangeNotifier {
    /// Marks every subscriber as changed.
    pub fn notify(&self) {
        self.0.send_replace(());
    }

    /// Returns a receiver for the changes after this call.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }
}
