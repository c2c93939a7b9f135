//! Runs brokers as child processes.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Client, HttpClient, ResourceUsage, wait_for, wait_until};

/// An nsqd command line, from which brokers are started.
#[derive(Clone, Debug)]
pub struct Nsqd {
    command: Vec<OsString>,
    flags: Vec<String>,
    hub_flags: Vec<String>,
}

impl Nsqd {
    /// Creates a command line that runs `program` with no extra flags.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self { command: vec![program.into()], flags: Vec::new(), hub_flags: Vec::new() }
    }

    /// Runs `script` in a shell, which then executes the broker.
    pub fn with_shell_setup(self, script: &str) -> Self {
        self.with_wrapper(["sh", "-c", &format!(r#"{script}; exec "$0" "$@""#)])
    }

    /// Appends the broker's command line to `wrapper`, which must execute it.
    pub fn with_wrapper(mut self, wrapper: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.command.splice(..0, wrapper.into_iter().map(Into::into));
        self
    }

    /// Appends a command-line argument.
    pub fn with_flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Appends a command-line argument that only a cluster's hubs get.
    pub fn with_hub_flag(mut self, flag: impl Into<String>) -> Self {
        self.hub_flags.push(flag.into());
        self
    }

    /// Appends the arguments of [`Self::with_hub_flag`].
    pub(crate) fn apply_hub_flags(mut self) -> Self {
        self.flags.append(&mut self.hub_flags);
        self
    }

    /// Starts a broker on unused loopback ports with an empty data directory, and waits until it
    /// listens.
    pub fn start(self) -> Broker {
        self.start_with_data(|_| ())
    }

    /// Like [`Self::start`], but first calls `populate` with the data directory.
    pub fn start_with_data(self, populate: impl FnOnce(&Path)) -> Broker {
        let mut broker = self.spawn_with_data(populate);
        broker.process.wait_until_serving();
        broker
    }

    /// Like [`Self::start_with_data`], but does not wait for the broker to listen.
    pub fn spawn_with_data(self, populate: impl FnOnce(&Path)) -> Broker {
        let directory = tempfile::tempdir().unwrap();
        let data_directory = directory.path().join("data");
        fs::create_dir(&data_directory).unwrap();
        populate(&data_directory);
        Broker { process: self.spawn_process(&data_directory), nsqd: self, directory }
    }

    /// Asserts that a broker fails to start on `data_directory`, and returns its log.
    pub fn expect_startup_failure(&self, data_directory: &Path) -> String {
        let mut process = self.spawn_process(data_directory);
        let status = process.wait_for_exit();
        assert!(status.code().is_some_and(|code| code != 0), "the broker exited with {status}");
        process.read_log()
    }

    fn spawn_process(&self, data_directory: &Path) -> Process {
        let directory = tempfile::tempdir().unwrap();
        let child = Command::new(&self.command[0])
            .args(&self.command[1..])
            .args(["--tcp-address=127.0.0.1:0", "--http-address=127.0.0.1:0"])
            .arg("--https-address=127.0.0.1:0")
            .arg(format!("--data-path={}", data_directory.display()))
            .args(&self.flags)
            .stdin(Stdio::null())
            .stderr(File::create(directory.path().join("log")).unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.command));
        Process { child, directory }
    }
}

/// A child process and the temporary directory that contains its log.
struct Process {
    child: Child,
    directory: TempDir,
}

impl Process {
    fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.path().join("log")).unwrap()).into_owned()
    }

    fn find_address(&self, port_name: &str) -> Option<SocketAddr> {
        let log = self.read_log();
        let (line, _) =
            log.split_once(&format!("{port_name}: listening on "))?.1.split_once('\n')?;
        line.split_whitespace().next()?.parse().ok()
    }

    fn wait_until_serving(&mut self) {
        wait_until("the broker to listen", || {
            assert_eq!(self.child.try_wait().unwrap(), None, "the broker exited during startup");
            self.read_log().contains("TCP: listening on ")
        });
    }

    fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the broker to exit", || self.child.try_wait().unwrap())
    }

    fn kill(&mut self) {
        // Both calls fail only if the child has already exited.
        let _ = (self.child.kill(), self.child.wait());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log.lines().collect();
            let last_lines = lines[lines.len().saturating_sub(20)..].join("\n");
            eprintln!("--- last log lines of broker {}\n{last_lines}", self.child.id());
        }
    }
}

/// A broker process and its data directory. Dropping it kills the process and deletes the
/// directory.
pub struct Broker {
    nsqd: Nsqd,
    process: Process,
    directory: TempDir,
}

impl Broker {
    /// The id of the current process.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process.child)
    }

    /// Reads the CPU time and memory usage of the process.
    pub fn measure_usage(&self) -> ResourceUsage {
        ResourceUsage::measure(self.process.child.id())
    }

    /// The value of `--data-path`.
    pub fn data_directory(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    /// Returns the broker's log since its last start.
    pub fn read_log(&self) -> String {
        self.process.read_log()
    }

    /// The address of the listener named `TCP`, `HTTP`, `HTTPS`, `LOOKUP` or `LINK`. A restart may
    /// change it.
    pub fn address(&self, port_name: &str) -> SocketAddr {
        wait_for(&format!("the {port_name} port"), || self.process.find_address(port_name))
    }

    /// Sends `signal` to the process.
    pub fn send_signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Stops the broker with SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the broker, and empties its data directory.
    pub fn wipe(&mut self) {
        self.kill();
        fs::remove_dir_all(self.data_directory()).unwrap();
        fs::create_dir(self.data_directory()).unwrap();
    }

    /// Stops the broker with SIGTERM, and asserts that it exits successfully.
    pub fn terminate(&mut self) {
        self.send_signal(Signal::TERM);
        let status = self.wait_for_exit();
        assert!(status.success(), "the broker exited with {status}");
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.process.wait_for_exit()
    }

    /// Kills the broker if it is running, and starts a new process on the same data directory.
    pub fn restart(&mut self) {
        self.respawn();
        self.process.wait_until_serving();
    }

    /// Like [`Self::restart`], but does not wait for the new process to listen.
    pub fn respawn(&mut self) {
        self.kill();
        self.process = self.nsqd.spawn_process(&self.data_directory());
    }

    /// Opens a connection to the TCP port.
    pub fn connect(&self) -> Client {
        Client::connect(self.address("TCP"))
    }

    /// A client for the HTTP port.
    pub fn http(&self) -> HttpClient {
        HttpClient::new(self.address("HTTP"))
    }

    /// Sends a POST to `target`, such as `/topic/pause?topic=t`, and asserts status 200.
    #[track_caller]
    pub fn post_admin_request(&self, target: &str) {
        self.http().post(target, "").assert_ok();
    }

    /// Creates `topic` and its `channel` over HTTP.
    #[track_caller]
    pub fn create_channel(&self, topic: &str, channel: &str) {
        self.post_admin_request(&format!("/topic/create?topic={topic}"));
        self.post_admin_request(&format!("/channel/create?topic={topic}&channel={channel}"));
    }

    /// Returns the topic's entry in `/stats`, or null.
    pub fn fetch_topic_stats(&self, topic: &str) -> Value {
        let stats =
            self.http().get(&format!("/stats?format=json&topic={topic}")).assert_ok().json();
        stats["topics"][0].clone()
    }

    /// Returns the channel's entry in `/stats`, or null.
    pub fn fetch_channel_stats(&self, topic: &str, channel: &str) -> Value {
        let stats = self.fetch_topic_stats(topic);
        let mut channels = stats["channels"].as_array().into_iter().flatten();
        channels.find(|entry| entry["channel_name"] == channel).cloned().unwrap_or_default()
    }

    /// Returns the number of the channel's messages that are queued, in flight or deferred on this
    /// broker.
    pub fn count_unfinished(&self, topic: &str, channel: &str) -> u64 {
        let stats = self.fetch_channel_stats(topic, channel);
        let get_count = |field| stats[field].as_u64().expect("the channel is in /stats");
        get_count("depth") + get_count("in_flight_count") + get_count("deferred_count")
    }

    /// Waits until the channel has no queued, in-flight or deferred message.
    #[track_caller]
    pub fn wait_until_finished(&self, topic: &str, channel: &str) {
        wait_until("every message to be finished", || self.count_unfinished(topic, channel) == 0);
    }
}
