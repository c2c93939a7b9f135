use std::collections::BTreeSet;

use parking_lot::{Condvar, Mutex};

/// A mutex for each topic name, which takes no memory while it is unlocked.
#[derive(Debug, Default)]
pub(super) struct NameLocks {
    locked_names: Mutex<BTreeSet<String>>,
    unlocked: Condvar,
}

/// Unlocks a name on drop.
pub struct NameGuard<'a> {
    locks: &'a NameLocks,
    name: &'a str,
}

impl NameLocks {
    /// Blocks until no other guard has `name`.
    pub fn lock<'a>(&'a self, name: &'a str) -> NameGuard<'a> {
        let mut locked_names = self.locked_names.lock();
        self.unlocked.wait_while(&mut locked_names, |names| names.contains(name));
        locked_names.insert(name.to_owned());
        NameGuard { locks: self, name }
    }
}

impl Drop for NameGuard<'_> {
    fn drop(&mut self) {
        self.locks.locked_names.lock().remove(self.name);
        self.locks.unlocked.notify_all();
    }
}
