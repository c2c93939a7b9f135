//! Reads this process's resource usage from `/proc`.

/// `USER_HZ`: the unit of CPU times in `/proc`, independent of the kernel's tick rate.
const TICKS_PER_SECOND: f64 = 100.0;

/// Returns this process's resident memory in bytes, or 0 if `/proc` is unavailable.
pub fn read_resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| line.strip_circumfix("VmRSS:", "kB"));
    kibibytes.and_then(|number| number.trim().parse::<u64>().ok()).unwrap_or(0) * 1024
}

/// Returns this process's user and system CPU time, or `None` if `/proc` is unavailable.
pub(crate) fn read_cpu_seconds() -> Option<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    // The command name, in parentheses, may contain spaces. `utime` and `stime` are the 12th and
    // 13th fields after it.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    Some(times.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()? / TICKS_PER_SECOND)
}
