//! The directory tree, in the cache and on durable storage.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use fastrand::Rng;

/// Identifies a file or directory independently of its name.
pub(super) type Inode = usize;

const ROOT: Inode = 0;

type Entries = BTreeMap<String, Inode>;

/// The entries of all directories. A change is durable once its directory is synced.
#[derive(Clone, Debug, Default)]
pub(super) struct DirectoryTree {
    directories: BTreeMap<Inode, DirectoryNode>,
    last_inode: Inode,
    unsynced_moves: Vec<Move>,
}

/// A rename between two directories. It is atomic, and durable once either of them is synced. It
/// does not make the destination's own name durable.
#[derive(Clone, Debug)]
struct Move {
    inode: Inode,
    source: Inode,
    destination: Inode,
    name: String,
}

#[derive(Clone, Debug, Default)]
struct DirectoryNode {
    cached: Entries,
    durable: Entries,
    /// Each change assigns an inode a new name, or unlinks it with `None`.
    unsynced: Vec<(Inode, Option<String>)>,
}

fn apply_change(entries: &mut Entries, inode: Inode, name: Option<String>) {
    entries.retain(|_, other| *other != inode);
    entries.extend(name.map(|name| (name, inode)));
}

fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl DirectoryTree {
    /// Resolves `path` to its inode.
    pub fn find(&self, path: &Path) -> io::Result<Inode> {
        let resolve_component = |directory, name: &std::ffi::OsStr| {
            self.directories.get(&directory)?.cached.get(name.to_str()?).copied()
        };
        path.iter().try_fold(ROOT, resolve_component).ok_or(io::ErrorKind::NotFound.into())
    }

    /// Returns the names and inodes in `directory`.
    pub fn entries(&self, directory: Inode) -> impl Iterator<Item = (&String, &Inode)> {
        self.directories.get(&directory).into_iter().flat_map(|directory| &directory.cached)
    }

    /// Returns every linked file and directory.
    pub fn inodes(&self) -> impl Iterator<Item = &Inode> {
        self.directories.values().flat_map(|directory| directory.cached.values())
    }

    /// Resolves `path`, creating its last component if it is missing.
    pub fn find_or_create(&mut self, path: &Path) -> io::Result<Inode> {
        self.find(path).or_else(|_| {
            self.last_inode += 1;
            self.record_change(path, self.last_inode, Some(get_file_name(path)))?;
            Ok(self.last_inode)
        })
    }

    /// Renames `from`, or removes it if `to` is `None`.
    pub fn rename(&mut self, from: &Path, to: Option<&Path>) -> io::Result<()> {
        let inode = self.find(from)?;
        let Some(to) = to.filter(|to| to.parent() != from.parent()) else {
            return self.record_change(from, inode, to.map(get_file_name));
        };
        let (source, destination) = (self.find_parent(from)?, self.find_parent(to)?);
        let change = Move { inode, source, destination, name: get_file_name(to) };
        self.apply_move(&change, |directory| &mut directory.cached);
        self.unsynced_moves.push(change);
        Ok(())
    }

    /// Makes the entries of `directory` durable.
    pub fn sync(&mut self, directory: Inode) {
        self.persist_moves(|change| change.source == directory || change.destination == directory);
        let directory = self.directories.entry(directory).or_default();
        directory.durable.clone_from(&directory.cached);
        directory.unsynced.clear();
    }

    /// Simulates a power loss, in which each unsynced change persists with `persist_probability`.
    pub fn cut_power(&mut self, persist_probability: f32, rng: &mut Rng) {
        self.persist_moves(|_| rng.f32() < persist_probability);
        self.unsynced_moves.clear();
        for directory in self.directories.values_mut() {
            for (inode, name) in
                directory.unsynced.drain(..).filter(|_| rng.f32() < persist_probability)
            {
                apply_change(&mut directory.durable, inode, name);
            }
            directory.cached.clone_from(&directory.durable);
        }
    }

    fn find_parent(&self, path: &Path) -> io::Result<Inode> {
        self.find(path.parent().unwrap_or(path))
    }

    fn apply_move(&mut self, change: &Move, get_entries: fn(&mut DirectoryNode) -> &mut Entries) {
        for (directory, name) in [(change.source, None), (change.destination, Some(&change.name))] {
            let entries = get_entries(self.directories.entry(directory).or_default());
            apply_change(entries, change.inode, name.cloned());
        }
    }

    fn persist_moves(&mut self, should_persist: impl FnMut(&mut Move) -> bool) {
        for change in self.unsynced_moves.extract_if(.., should_persist).collect::<Vec<_>>() {
            self.apply_move(&change, |directory| &mut directory.durable);
            // Earlier changes to its old name can no longer take effect.
            let source = self.directories.entry(change.source).or_default();
            source.unsynced.retain(|(inode, _)| *inode != change.inode);
        }
    }

    fn record_change(&mut self, path: &Path, inode: Inode, name: Option<String>) -> io::Result<()> {
        let parent = self.find_parent(path)?;
        let directory = self.directories.entry(parent).or_default();
        apply_change(&mut directory.cached, inode, name.clone());
        directory.unsynced.push((inode, name));
        Ok(())
    }
}
