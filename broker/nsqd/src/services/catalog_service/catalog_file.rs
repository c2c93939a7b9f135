use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Context;
use nsq_catalog::{Catalog, CatalogUpdate, UpdateScope};
use nsq_log::{Directory, add_json_checksum, verify_json_checksum};
use nsq_queue::{Nanos, SECOND};
use parking_lot::Mutex;

use crate::disk_io::run_disk_io;
use crate::services::NodeInfo;

const FILE_NAME: &str = "catalog.json";
/// The entries that have changed since [`FILE_NAME`] was written, if the catalog is large.
const CHANGES_FILE_NAME: &str = "catalog-changes.json";

/// A catalog with fewer entries is always written completely.
const MIN_LARGE_ENTRY_COUNT: usize = 1024;
/// A large catalog is written completely once more than one entry in this many has changed.
const MAX_CHANGES_DIVISOR: usize = 32;
/// About this many entries are copied to a snapshot at a time.
const ENTRIES_PER_PART: usize = 8192;

/// How long a cluster keeps the tombstone of a deleted topic or channel. A broker that was
/// disconnected for longer recreates the ones that it still has.
const TOMBSTONE_RETENTION: Nanos = 30 * 24 * 3600 * SECOND;

/// Reads and writes the catalog's files. An older snapshot never overwrites a newer one.
#[derive(Debug)]
pub(super) struct CatalogFile {
    directory: Directory,
    node: Arc<NodeInfo>,
    /// The [`Catalog::sequence`] of the last snapshot written, or the maximum once it is closed.
    saved_sequence: AtomicU64,
    /// The sequence number of the contents of [`FILE_NAME`], or 0.
    base_sequence: AtomicU64,
    /// Whether [`CHANGES_FILE_NAME`] may exist.
    has_changes_file: AtomicBool,
    write_lock: Mutex<()>,
}

/// The durable entries of a catalog, as of one [`Catalog::sequence`] or later.
pub(super) struct CatalogSnapshot {
    sequence: u64,
    /// Whether it has only the changes for [`CHANGES_FILE_NAME`].
    is_incremental: bool,
    contents: CatalogUpdate,
    /// The first topic that has yet to be copied, if there is one.
    next_topic: Option<String>,
}

impl CatalogSnapshot {
    /// Begins a snapshot of all of `catalog`, which [`Self::copy_next_part`] completes.
    pub fn begin_full(catalog: &Catalog) -> Self {
        let sequence = catalog.sequence();
        let contents = catalog.collect_changes_since(sequence, UpdateScope::All);
        Self { sequence, is_incremental: false, contents, next_topic: Some(String::new()) }
    }

    pub fn into_update(self) -> CatalogUpdate {
        self.contents
    }

    /// Copies the next part of `catalog`, if there is one. Returns whether more parts remain.
    pub fn copy_next_part(&mut self, catalog: &Catalog) -> bool {
        let Some(first_topic) = self.next_topic.take() else { return false };
        let (part, next_topic) =
            catalog.collect_part(0, UpdateScope::All, &first_topic, ENTRIES_PER_PART);
        self.contents.quotas = self.contents.quotas.take().or(part.quotas);
        let durable_entries = part.entries.into_iter().filter(|(key, _)| !key.is_ephemeral());
        self.contents.entries.extend(durable_entries);
        self.next_topic = next_topic;
        self.next_topic.is_some()
    }
}

impl CatalogFile {
    pub fn new(directory: Directory, node: Arc<NodeInfo>) -> Self {
        Self {
            directory,
            node,
            saved_sequence: AtomicU64::new(0),
            base_sequence: AtomicU64::new(0),
            has_changes_file: AtomicBool::new(false),
            write_lock: Mutex::new(()),
        }
    }

    /// Returns the stored catalog, which is empty if there is no file.
    pub fn read(&self) -> anyhow::Result<Catalog> {
        let mut catalog = Catalog::default();
        let changes = self.directory.read(CHANGES_FILE_NAME)?;
        self.has_changes_file.store(changes.is_some(), Ordering::Relaxed);
        if let Some(base) = self.decode_file(FILE_NAME, self.directory.read(FILE_NAME)?)? {
            catalog.merge(base);
            self.base_sequence.store(catalog.sequence(), Ordering::Relaxed);
            catalog.merge(self.decode_file(CHANGES_FILE_NAME, changes)?.unwrap_or_default());
            // These homes are on the disk already.
            catalog.take_previous_homes();
        }
        Ok(catalog)
    }

    /// Returns the time up to which tombstones can be purged. Only a cluster needs any.
    pub fn compute_tombstone_cutoff(&self) -> Nanos {
        if self.node.is_clustered() {
            self.node.clock().now().wall.saturating_sub(TOMBSTONE_RETENTION)
        } else {
            Nanos::MAX
        }
    }

    /// Copies the recent changes of a large `catalog`, or else purges expired tombstones and copies
    /// all of it. Returns `None` if the files are up to date.
    pub fn take_snapshot(&self, catalog: &mut Catalog) -> Option<CatalogSnapshot> {
        let mut snapshot = self.begin_snapshot(catalog)?;
        while snapshot.copy_next_part(catalog) {}
        Some(snapshot)
    }

    /// Like [`Self::take_snapshot`], but the caller must complete the snapshot with
    /// [`CatalogSnapshot::copy_next_part`]. The catalog may change between the parts.
    pub fn begin_snapshot(&self, catalog: &mut Catalog) -> Option<CatalogSnapshot> {
        if self.is_saved(catalog.sequence()) {
            return None;
        }
        let (base_sequence, entry_count) =
            (self.base_sequence.load(Ordering::Relaxed), catalog.entry_count());
        // An outdated file of changes is harmless only where tombstones are kept.
        let is_incremental = self.node.is_clustered()
            && entry_count >= MIN_LARGE_ENTRY_COUNT
            && !catalog.has_more_changes_than(base_sequence, entry_count / MAX_CHANGES_DIVISOR);
        if !is_incremental {
            catalog.purge_tombstones(self.compute_tombstone_cutoff());
            return Some(CatalogSnapshot::begin_full(catalog));
        }
        let mut contents = catalog.collect_changes_since(base_sequence, UpdateScope::All);
        contents.entries.retain(|(key, _)| !key.is_ephemeral());
        let sequence = catalog.sequence();
        Some(CatalogSnapshot { sequence, is_incremental, contents, next_topic: None })
    }

    /// Stores `snapshot`, unless a newer one is stored. It blocks until the file is durable.
    pub fn write(&self, snapshot: &CatalogSnapshot) -> io::Result<()> {
        let _guard = self.write_lock.lock();
        if self.is_saved(snapshot.sequence) {
            return Ok(());
        }
        let json = add_json_checksum(&serde_json::to_vec(&snapshot.contents)?);
        if snapshot.is_incremental {
            self.has_changes_file.store(true, Ordering::Relaxed);
            self.directory.replace(CHANGES_FILE_NAME, &json)?;
        } else {
            self.directory.replace(FILE_NAME, &json)?;
            if self.has_changes_file.load(Ordering::Relaxed) {
                match self.directory.remove(CHANGES_FILE_NAME) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ => self.has_changes_file.store(false, Ordering::Relaxed),
                }
            }
            self.base_sequence.store(snapshot.sequence, Ordering::Relaxed);
        }
        self.saved_sequence.fetch_max(snapshot.sequence, Ordering::Release);
        Ok(())
    }

    /// Runs [`Self::write`] without blocking the calling thread.
    pub async fn write_in_background(self: Arc<Self>, snapshot: CatalogSnapshot) -> io::Result<()> {
        run_disk_io(self.directory.clone(), move |_| self.write(&snapshot)).await
    }

    /// Makes every later snapshot count as written.
    pub fn close(&self) {
        self.saved_sequence.store(u64::MAX, Ordering::Release);
    }

    /// Decodes the `bytes` of the file `name`. Returns `None` if it is missing, or is a shard's and
    /// corrupt.
    fn decode_file(
        &self,
        name: &str,
        bytes: Option<Vec<u8>>,
    ) -> anyhow::Result<Option<CatalogUpdate>> {
        let path = self.directory.path().join(name);
        match bytes.as_deref().map(decode_catalog).transpose() {
            // The file may be corrupt on every replica, and the hub has a catalog of its own.
            Err(error) if self.node.ordinal().is_some() => {
                tracing::error!(%error, "{} is corrupt; using the hub's", path.display());
                Ok(None)
            }
            result => result.with_context(|| {
                format!(
                    "{} is corrupt; deleting it keeps all messages but loses the paused states",
                    path.display()
                )
            }),
        }
    }

    /// Whether the files have every change up to `sequence`.
    pub fn is_saved(&self, sequence: u64) -> bool {
        self.saved_sequence.load(Ordering::Acquire) >= sequence
    }
}

fn decode_catalog(bytes: &[u8]) -> anyhow::Result<CatalogUpdate> {
    anyhow::ensure!(verify_json_checksum(bytes), "its checksum does not match its contents");
    Ok(serde_json::from_slice(bytes)?)
}

#[cfg(test)]
mod tests {
    use nsq_catalog::CatalogKey;

    use super::*;
    use crate::services::fixture::{create_node, parse_options};

    #[test]
    fn older_snapshot_does_not_overwrite_a_newer_one() {
        let file = CatalogFile::new(Directory::in_memory(), create_node(&parse_options("")));
        let mut catalog = Catalog::default();
        let [older, newer] = ["a", "b"].map(|topic| {
            catalog.create(&CatalogKey::for_topic(topic), 1);
            file.take_snapshot(&mut catalog).unwrap()
        });
        file.write(&newer).unwrap();
        file.write(&older).unwrap();
        assert_eq!(file.read().unwrap().entry_count(), 2);
        assert!(file.take_snapshot(&mut catalog).is_none());
    }

    #[test]
    fn large_catalog_is_rewritten_only_after_many_changes() {
        let (directory, node) = (Directory::in_memory(), create_node(&parse_options("--role=hub")));
        let mut sizes = Vec::new();
        for indexes in [0..2000, 2000..2001, 2001..2002, 2002..2100] {
            let file = CatalogFile::new(directory.clone(), node.clone());
            let mut catalog = file.read().unwrap();
            assert_eq!(catalog.entry_count(), indexes.start);
            indexes
                .for_each(|index| catalog.create(&CatalogKey::for_topic(&format!("t{index}")), 1));
            file.write(&file.take_snapshot(&mut catalog).unwrap()).unwrap();
            sizes.push([FILE_NAME, CHANGES_FILE_NAME].map(|name| {
                let bytes = directory.read(name).unwrap();
                bytes.map_or(0, |bytes| decode_catalog(&bytes).unwrap().entries.len())
            }));
        }
        assert_eq!(sizes, [[2000, 0], [2000, 1], [2000, 2], [2100, 0]]);
    }

    #[test]
    fn change_between_the_parts_of_a_snapshot_is_in_the_next_one() {
        let node = create_node(&parse_options("--role=hub"));
        let (file, mut catalog) =
            (CatalogFile::new(Directory::in_memory(), node), Catalog::default());
        for index in 0..=ENTRIES_PER_PART {
            catalog.create(&CatalogKey::for_topic(&format!("t{index}")), 1);
        }
        let mut snapshot = file.begin_snapshot(&mut catalog).unwrap();
        assert!(snapshot.copy_next_part(&catalog));
        catalog.create(&CatalogKey::for_topic("a"), 1);
        assert!(!snapshot.copy_next_part(&catalog));
        file.write(&snapshot).unwrap();
        file.write(&file.take_snapshot(&mut catalog).unwrap()).unwrap();
        assert_eq!(file.read().unwrap().entry_count(), ENTRIES_PER_PART + 2);
    }

    #[test]
    fn flipped_bit_that_leaves_valid_json_is_detected() {
        let directory = Directory::in_memory();
        let file = CatalogFile::new(directory.clone(), create_node(&parse_options("")));
        let mut catalog = Catalog::default();
        catalog.create(&CatalogKey::for_topic("orders"), 1);
        file.write(&file.take_snapshot(&mut catalog).unwrap()).unwrap();
        let json = String::from_utf8(directory.read(FILE_NAME).unwrap().unwrap()).unwrap();
        directory.replace(FILE_NAME, json.replace("orders", "orderr").as_bytes()).unwrap();
        let message = format!("{:#}", file.read().unwrap_err());
        assert!(message.contains("checksum does not match"), "{message}");
    }
}
