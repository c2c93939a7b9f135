//! Keeps a protected follower's old files intact during its reconciliation. New and changed files
//! have temporary names beside them until they are installed.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use crate::frame::FileId;
use crate::path::{STAGED_SUFFIX, get_parent, is_file_path, is_topic_path, join_path};
use crate::replica::{InstallPlan, Writer};

/// The leader's topic directories, and how the follower stores them until the install.
#[derive(Debug, Default)]
pub(super) struct Staging {
    directories: BTreeSet<Arc<str>>,
    /// Those that the old files do not have.
    new_directories: BTreeSet<Arc<str>>,
}

impl Staging {
    pub fn create_directory(&mut self, writer: &Writer, path: &Arc<str>) -> io::Result<()> {
        self.directories.insert(path.clone());
        if writer.replica().lock_state().tree.directories().contains(path) {
            return Ok(());
        }
        self.new_directories.insert(path.clone());
        writer.create_directory(&format!("{path}{STAGED_SUFFIX}"))
    }

    pub fn remove_directory(&mut self, writer: &Writer, path: &str) -> io::Result<()> {
        self.directories.remove(path);
        self.new_directories.remove(path);
        writer.remove_directory(&format!("{path}{STAGED_SUFFIX}"))
    }

    /// Returns the temporary path of the leader's file `id`, whose final path is `path`.
    pub fn get_staged_path(&self, id: FileId, path: &str) -> String {
        let directory = get_parent(path);
        let suffix = if self.new_directories.contains(directory) { STAGED_SUFFIX } else { "" };
        format_staged_path(&format!("{directory}{suffix}"), id)
    }

    /// Installs `files`: the id and the final path of each of the leader's, and whether it is staged.
    pub fn install<'a>(
        self,
        writer: &Writer,
        files: impl Iterator<Item = (FileId, &'a str, bool)>,
    ) -> io::Result<()> {
        let (mut plan, mut final_paths) = (InstallPlan::default(), BTreeSet::new());
        for (id, path, is_staged) in files {
            final_paths.insert(path);
            if is_staged {
                plan.renamed_files
                    .push((format_staged_path(get_parent(path), id), path.to_owned()));
            }
        }
        let old = writer.replica().lock_state().tree.to_listing();
        plan.removed_directories = (old.directories.iter())
            .filter(|path| is_topic_path(path) && !self.directories.contains(*path))
            .map(ToString::to_string)
            .collect();
        plan.removed_files = (old.files.iter())
            .filter(|(_, path)| is_file_path(path) && !final_paths.contains(&**path))
            .map(|(_, path)| path.to_string())
            .collect();
        plan.new_directories = self.new_directories.iter().map(ToString::to_string).collect();
        writer.install(&plan)
    }
}

fn format_staged_path(directory: &str, id: FileId) -> String {
    join_path(directory, &format!("{id}{STAGED_SUFFIX}"))
}
