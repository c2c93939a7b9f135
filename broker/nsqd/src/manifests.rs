//! Applies Topic and Channel manifests from files, so that a standalone broker can use the same
//! settings as a cluster.

mod resources;
mod spec;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use nsq_catalog::DesiredState;
use tokio::signal::unix::Signal;

use crate::Broker;
use resources::Resources;

/// Reads and validates the manifests in `paths`, which are files or directories.
pub fn read_manifests(paths: &[PathBuf]) -> anyhow::Result<DesiredState> {
    let mut resources = Resources::default();
    for path in paths {
        let previous_count = resources.document_count();
        for file in
            list_manifest_files(path).with_context(|| format!("cannot read {}", path.display()))?
        {
            resources.add_file(&file).with_context(|| file.display().to_string())?;
        }
        // An empty file, such as the output of a failed export, would otherwise remove every
        // declaration.
        ensure!(
            resources.document_count() > previous_count,
            "{}: no manifest found",
            path.display()
        );
    }
    resources.into_desired_state()
}

/// Reloads the manifests on each SIGHUP. Files are not watched, because reading a partly written
/// file would remove declarations.
pub async fn run_reload_loop(broker: Arc<Broker>, mut hangups: Signal) {
    while hangups.recv().await.is_some() {
        let reload = async {
            broker.catalog().apply_manifests(read_manifests(&broker.options().manifests)?).await
        };
        match reload.await {
            Ok(()) => tracing::info!("applied the manifests"),
            Err(error) => tracing::error!("the manifests were not applied: {error:#}"),
        }
    }
}

/// Returns `path` if it is a file. Otherwise, like `kubectl apply -f`, returns the directory's YAML
/// and JSON files without recursing.
fn list_manifest_files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.metadata()?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files =
        path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|extension| {
            ["yaml", "yml", "json"].map(AsRef::as_ref).contains(&extension)
        })
    });
    files.sort();
    Ok(files)
}
