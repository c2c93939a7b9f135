//! The controls of glibc's malloc. With another C library they do nothing.

/// A parameter of `mallopt(3)`.
pub(crate) enum MallocOption {
    ArenaMax,
    MmapThreshold,
    TrimThreshold,
}

cfg_select! {
    all(target_os = "linux", target_env = "gnu") => {
        /// Sets `option` to `value`. glibc ignores a value that is out of range.
        pub(crate) fn set_malloc_option(option: MallocOption, value: usize) {
            let parameter = match option {
                MallocOption::ArenaMax => libc::M_ARENA_MAX,
                MallocOption::MmapThreshold => libc::M_MMAP_THRESHOLD,
                MallocOption::TrimThreshold => libc::M_TRIM_THRESHOLD,
            };
            // SAFETY: These parameters affect only where malloc gets and returns memory.
            unsafe { libc::mallopt(parameter, value.try_into().unwrap_or(libc::c_int::MAX)) };
        }

        /// Returns the pages that hold no allocation to the kernel, except for those at the end of
        /// a thread's arena.
        pub fn release_free_pages() {
            // SAFETY: It has no precondition, and locks each arena that it visits.
            unsafe { libc::malloc_trim(0) };
        }
    }
    _ => {
        pub(crate) fn set_malloc_option(_option: MallocOption, _value: usize) {}

        /// Does nothing without glibc.
        pub fn release_free_pages() {}
    }
}
