//! Replaces a follower's files with staged ones, atomically with respect to crashes.

use std::io;

use nsq_log::ignore_not_found;
use serde::{Deserialize, Serialize};

use super::Writer;
use crate::frame::{decode_file, encode_file};
use crate::path::STAGED_SUFFIX;

/// Holds the [`InstallPlan`] from its commit point until it is complete.
const INSTALL_FILE: &str = "install";

/// The steps of an install. No step removes or renames another's result, so they can be repeated.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct InstallPlan {
    pub removed_directories: Vec<String>,
    pub removed_files: Vec<String>,
    /// The final path of each staged directory.
    pub new_directories: Vec<String>,
    /// The path of each staged file once its directory is renamed, and its final path.
    pub renamed_files: Vec<(String, String)>,
}

impl Writer {
    /// Makes the staged files durable, and then commits and runs `plan`.
    pub fn install(&self, plan: &InstallPlan) -> io::Result<()> {
        if *plan == InstallPlan::default() {
            return Ok(());
        }
        self.sync_dirty()?;
        {
            let _guard = self.lock_shared()?;
            self.replica.directory.replace(INSTALL_FILE, &encode_file(plan))?;
        }
        self.run_plan(plan)
    }

    /// Completes an install that was interrupted after its commit point.
    pub(super) fn resume_install(&self) -> io::Result<()> {
        let Some(bytes) = self.replica.directory.read(INSTALL_FILE)? else { return Ok(()) };
        let plan = decode_file(&bytes);
        if plan.is_none() {
            let path = self.replica.directory.path().join(INSTALL_FILE);
            tracing::error!(file = %path.display(), "the install plan is corrupt; the replica is incomplete");
            self.mark_incomplete()?;
        }
        self.run_plan(&plan.unwrap_or_default())
    }

    fn run_plan(&self, plan: &InstallPlan) -> io::Result<()> {
        plan.removed_directories.iter().try_for_each(|path| self.remove_directory(path))?;
        plan.removed_files.iter().try_for_each(|path| self.remove_file(path))?;
        for path in &plan.new_directories {
            self.rename_directory(&format!("{path}{STAGED_SUFFIX}"), path)?;
        }
        for (from, to) in &plan.renamed_files {
            ignore_not_found(self.rename_file(from, to))?;
        }
        self.sync_dirty()?;
        self.remove_marker(INSTALL_FILE)
    }
}
