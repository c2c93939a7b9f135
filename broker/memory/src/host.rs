//! Reads the memory limit that the host imposes on this process.

use std::fs;
use std::path::Path;

/// Returns the cgroup's memory limit in bytes, or the machine's physical memory if that is less.
/// Returns `None` on systems other than Linux.
pub fn read_host_memory_limit() -> Option<u64> {
    find_min_limit(|path| fs::read_to_string(path).unwrap_or_default())
}

/// A container may see its cgroup as the root or at its full path, and the limits of parent cgroups
/// apply too, so this reads every ancestor.
fn find_min_limit(read_file: impl Fn(&Path) -> String) -> Option<u64> {
    let meminfo = read_file("/proc/meminfo".as_ref());
    let kibibytes = meminfo.split_whitespace().nth(1).and_then(|total| total.parse::<u64>().ok());
    let mut limits = Vec::from_iter(kibibytes.map(|total| total << 10));
    for line in read_file("/proc/self/cgroup".as_ref()).lines() {
        let (mount, file, cgroup) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", cgroup] => ("/sys/fs/cgroup", "memory.max", cgroup),
            [_, "memory", cgroup] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", cgroup),
            _ => continue,
        };
        let cgroups = Path::new(cgroup.trim_start_matches('/')).ancestors();
        let files = cgroups.map(|cgroup| Path::new(mount).join(cgroup).join(file));
        limits.extend(files.filter_map(|file| read_file(&file).trim().parse::<u64>().ok()));
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn smallest_limit_is_found_with_cgroup_v1_and_v2() {
        const PHYSICAL_BYTES: u64 = 8 << 30;
        for (cgroups, file, text, expected) in [
            ("0::/\n", "memory.max", "134217728\n", 128 << 20),
            ("0::/\n", "memory.max", "max\n", PHYSICAL_BYTES),
            ("0::/pods/pod/nsqd\n", "pods/pod/memory.max", "67108864\n", 64 << 20),
            (
                "5:cpu:/a\n4:memory:/pods/a\n",
                "memory/memory.limit_in_bytes",
                "67108864\n",
                64 << 20,
            ),
            (
                "4:memory:/\n",
                "memory/memory.limit_in_bytes",
                "9223372036854771712\n",
                PHYSICAL_BYTES,
            ),
        ] {
            let read_file = |path: &Path| match path.to_str().unwrap() {
                "/proc/meminfo" => "MemTotal:        8388608 kB\n".to_owned(),
                "/proc/self/cgroup" => cgroups.to_owned(),
                _ if path == Path::new("/sys/fs/cgroup").join(file) => text.to_owned(),
                _ => String::new(),
            };
            assert_eq!(find_min_limit(read_file), Some(expected), "{cgroups} {file}");
        }
    }
}
