//! CPU time and memory usage of a process.

use std::fs;
use std::time::Duration;

/// The unit of CPU time in `/proc`, on every architecture.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The resource usage of a process since its start. Available only on Linux.
#[derive(Clone, Copy, Debug)]
pub struct ResourceUsage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub peak_resident_bytes: u64,
    /// Resident anonymous pages, which no other process shares.
    pub private_bytes: u64,
    /// Resident file-backed pages, mostly code, which the kernel can evict and read again.
    pub code_bytes: u64,
    /// Includes memory that was allocated and never touched.
    pub allocated_bytes: u64,
}

impl ResourceUsage {
    /// Reads the usage of process `pid` from `/proc`.
    pub fn measure(pid: u32) -> Self {
        let read_proc_file =
            |file| fs::read_to_string(format!("/proc/{pid}/{file}")).expect("cannot read /proc");
        let (stat, status) = (read_proc_file("stat"), read_proc_file("status"));
        let parse_number = |text: &str| text.parse::<u32>().unwrap();
        let fields_after_name = stat.rsplit_once(") ").unwrap().1;
        let user_and_system_ticks = fields_after_name.split(' ').skip(11).take(2);
        let get_bytes = |field| {
            let line = status.lines().find_map(|line| line.strip_prefix(field));
            let kib = line.expect("the process has exited").trim_end_matches("kB").trim();
            u64::from(parse_number(kib)) * 1024
        };
        Self {
            cpu: CLOCK_TICK * user_and_system_ticks.map(parse_number).sum(),
            resident_bytes: get_bytes("VmRSS:"),
            peak_resident_bytes: get_bytes("VmHWM:"),
            private_bytes: get_bytes("RssAnon:"),
            code_bytes: get_bytes("RssFile:"),
            allocated_bytes: get_bytes("VmData:"),
        }
    }
}
