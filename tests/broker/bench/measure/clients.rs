//! Loads from other programs. Each ends by printing its messages, seconds and CPU seconds.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nsq_load::{Workload, channel_name, topic_name};

use super::{Work, figures, wait_until_holding};
use crate::figure::Figures;
use crate::rig::Rig;

/// Its requests are as long as the generator's, which the stubs rely on.
const WRK_SCRIPT: &str = r#"
wrk.method, wrk.headers["Host"], wrk.body = "POST", "localhost", string.rep("x", BODY_LEN)
function done(summary)
  for kind, count in pairs(summary.errors) do assert(count == 0, kind) end
  print(summary.requests .. " " .. summary.duration / 1e6 .. " " .. os.clock())
end
"#;

pub fn wrk(rig: &Rig, program: &Path, duration: Duration) -> Figures {
    let Workload { producers, body_len, .. } = rig.load.workload;
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, WRK_SCRIPT.replace("BODY_LEN", &body_len.to_string())).unwrap();
    let mut wrk = Command::new(program);
    wrk.args(["-t1", &format!("-c{producers}"), &format!("-d{}", duration.as_secs().max(1))]);
    wrk.arg("-s").arg(script.path());
    wrk.arg(format!("http://{}/pub?topic={}", rig.brokers[0].address("HTTP"), topic_name(0)));
    let mut answered = 0;
    let figures = figures(&rig.pids(), || {
        let work = run(&mut wrk);
        answered = work.messages;
        work
    });
    // It does not wait for the last answer on each connection.
    let sent = answered..=answered + producers as u64;
    assert!(rig.held().is_none_or(|held| sent.contains(&held)), "the broker holds what it took");
    figures
}

pub fn pynsq(rig: &Rig, python: &Path, duration: Duration) -> Figures {
    let mut client = Command::new(python);
    client.args(["-c", include_str!("pynsq_load.py"), &rig.brokers[0].address("TCP").to_string()]);
    client.args([topic_name(0), channel_name(0), duration.as_secs_f64().to_string()]);
    let figures = figures(&rig.pids(), || run(&mut client));
    wait_until_holding(rig, 0);
    figures
}

fn run(command: &mut Command) -> Work {
    let program = command.get_program().to_owned();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    assert!(output.status.success(), "{program:?} ended with {}", output.status);
    let text = String::from_utf8_lossy(&output.stdout);
    let mut words = text.lines().last().unwrap_or_default().split(' ');
    let [messages, time, cpu] = [(); 3].map(|()| words.next().unwrap().parse::<f64>().unwrap());
    let [time, cpu] = [time, cpu].map(Duration::from_secs_f64);
    Work { messages: messages as u64, time, cpu }
}
