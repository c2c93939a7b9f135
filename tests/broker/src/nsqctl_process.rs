//! Runs nsqctl as a child process.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::wait_for;

/// An `nsqctl` process in its own temporary directory. Dropping it kills the process.
pub struct NsqctlProcess {
    pub child: Child,
    directory: TempDir,
}

impl NsqctlProcess {
    /// Runs `nsqctl` through a symlink named after the first word of `command_line`, which is split
    /// at whitespace. The environment is cleared, so the user's kubeconfig is never read.
    pub fn start(nsqctl: &Path, command_line: &str) -> Self {
        Self::start_with(nsqctl, command_line, |_| ())
    }

    /// Like [`Self::start`], but `configure` can modify the command first.
    pub fn start_with(
        nsqctl: &Path,
        command_line: &str,
        configure: impl FnOnce(&mut Command),
    ) -> Self {
        let (directory, mut arguments) =
            (tempfile::tempdir().unwrap(), command_line.split_whitespace());
        let symlink = directory.path().join(arguments.next().unwrap());
        std::os::unix::fs::symlink(nsqctl, &symlink).unwrap();
        let create_file = |name| File::create(directory.path().join(name)).unwrap();
        let mut command = Command::new(symlink);
        command.args(arguments).current_dir(&directory).env_clear().env("HOME", directory.path());
        configure(
            command
                .stdin(Stdio::piped())
                .stdout(create_file("stdout"))
                .stderr(create_file("stderr")),
        );
        Self { child: command.spawn().unwrap(), directory }
    }

    /// The path of `name` in the working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns the standard output so far.
    pub fn read_stdout(&self) -> String {
        fs::read_to_string(self.path("stdout")).unwrap()
    }

    /// Returns the standard error so far.
    pub fn read_stderr(&self) -> String {
        fs::read_to_string(self.path("stderr")).unwrap()
    }

    /// Writes `input` to standard input, and closes it.
    pub fn write_stdin(mut self, input: impl AsRef<[u8]>) -> Self {
        self.child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
        self
    }

    /// Sends `signal` to the process.
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the process to exit, and asserts that its exit code is `code`.
    #[track_caller]
    pub fn assert_exit_code(mut self, code: i32) -> Self {
        let status = wait_for("nsqctl to exit", || self.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(code), "{status}");
        self
    }

    /// Asserts that the process exits successfully, and returns its standard output.
    #[track_caller]
    pub fn wait_for_output(self) -> String {
        self.assert_exit_code(0).read_stdout()
    }

    /// Sends SIGINT, and asserts that the process exits successfully.
    #[track_caller]
    pub fn interrupt(self) -> Self {
        self.send_signal(Signal::INT);
        self.assert_exit_code(0)
    }

    /// Returns the names and contents of the files in the subdirectory `directory`, sorted by name.
    pub fn read_files(&self, directory: &str) -> Vec<(String, Vec<u8>)> {
        let entries = fs::read_dir(self.path(directory)).into_iter().flatten().flatten();
        let read_entry = |entry: fs::DirEntry| {
            Some((entry.file_name().into_string().ok()?, fs::read(entry.path()).ok()?))
        };
        let mut files: Vec<_> = entries.filter_map(read_entry).collect();
        files.sort();
        files
    }

    /// Returns the lines of all files in the subdirectory `directory`, sorted.
    pub fn read_lines(&self, directory: &str) -> Vec<String> {
        let contents: Vec<_> =
            self.read_files(directory).into_iter().flat_map(|(_, bytes)| bytes).collect();
        let mut lines: Vec<_> =
            String::from_utf8_lossy(&contents).lines().map(String::from).collect();
        lines.sort();
        lines
    }
}

impl Drop for NsqctlProcess {
    fn drop(&mut self) {
        // Both calls fail only if the child has already exited.
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("--- stderr of nsqctl\n{}", self.read_stderr());
        }
    }
}
