//! Runs libFuzzer on the target named by `FUZZ_TARGET`. `../run` builds and starts it.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<nsq_fuzz::Target> = LazyLock::new(|| {
    nsq_fuzz::limit_memory();
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET");
    nsq_fuzz::TARGETS
        .iter()
        .find(|(target_name, _)| *target_name == name)
        .expect("FUZZ_TARGET is not in TARGETS")
        .1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
