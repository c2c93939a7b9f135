//! Inspects a pod's process through this machine's `/proc`, which only the test cluster allows.

use std::fs;
use std::path::Path;

use nsq_broker_tests::ResourceUsage;

use crate::Pod;

/// The main process of a pod's first container.
pub struct Process {
    pub pod: String,
    pid: u32,
}

impl Pod {
    /// Returns the status of the pod's first container, which in a producer pod is the sidecar.
    pub fn container_status(&self) -> &serde_json::Value {
        let status = &self.object["status"];
        &status.get("initContainerStatuses").unwrap_or(&status["containerStatuses"])[0]
    }

    /// Returns the runtime id of the pod's first container.
    pub(crate) fn container_id(&self) -> &str {
        self.container_status()["containerID"].as_str().unwrap().split_once("://").unwrap().1
    }

    /// Finds the process of the pod's first container by its cgroup.
    #[track_caller]
    pub fn find_process(&self) -> Process {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_in_container = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/cgroup"))
                .is_ok_and(|cgroups| cgroups.contains(self.container_id()))
        };
        Process {
            pod: self.name.clone(),
            pid: pids.find(is_in_container).expect("the container has no process on this machine"),
        }
    }
}

impl Process {
    /// Returns the process's CPU and memory usage.
    pub fn measure_usage(&self) -> ResourceUsage {
        ResourceUsage::measure(self.pid)
    }

    /// Counts the process's open file descriptors.
    pub fn count_descriptors(&self) -> u64 {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid));
        entries.unwrap_or_else(|_| panic!("the process of {} has exited", self.pod)).count() as u64
    }

    /// Returns the size of a broker's data directory.
    pub fn measure_disk_bytes(&self) -> u64 {
        sum_file_sizes(Path::new(&format!("/proc/{}/root/data", self.pid)))
    }
}

fn sum_file_sizes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| sum_file_sizes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}
