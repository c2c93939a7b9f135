//! A shard that crashed and lost the start of a migration would deliver its backlog out of order. So
//! it routes a topic by a new home only once the catalog's file has it.

use std::collections::BTreeMap;

use nsq_catalog::{Catalog, Home};

use super::catalog_file::CatalogFile;

/// The topics of a shard whose home has changed since the catalog was saved.
#[derive(Debug, Default)]
pub(super) struct UnsavedHomes(BTreeMap<String, HomeChange>);

#[derive(Debug)]
struct HomeChange {
    saved_home: Option<Home>,
    /// The catalog's sequence number after the topic's last change of home.
    sequence: u64,
}

impl UnsavedHomes {
    /// Adds the changes in `catalog` since the last call.
    pub fn record_changes(&mut self, catalog: &mut Catalog) {
        let sequence = catalog.sequence();
        for (name, saved_home) in catalog.take_previous_homes() {
            self.0.entry(name).or_insert(HomeChange { saved_home, sequence }).sequence = sequence;
        }
    }

    /// Removes the topics whose home is now in `file`, and yields their names.
    pub fn extract_saved(&mut self, file: &CatalogFile) -> impl Iterator<Item = String> {
        self.0.extract_if(.., |_, change| file.is_saved(change.sequence)).map(|(name, _)| name)
    }

    /// Returns the last saved home of the topic `name`, if the catalog has a newer one.
    pub fn find_saved_home(&self, name: &str) -> Option<Option<Home>> {
        Some(self.0.get(name)?.saved_home)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
