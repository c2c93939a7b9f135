use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nsq_log::{Directory, Log, Position, Quota, QuotaPolicy};
use nsq_mirror::{Progress, ReplicaFiles, SessionOptions, Source};
use nsq_storage_tests::FaultyDisk;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

pub const IN_SYNC: SessionOptions =
    SessionOptions { hub: 1, is_protected: true, is_same_history: true, may_be_ahead: false };
pub const PROTECTED: SessionOptions = SessionOptions { is_same_history: false, ..IN_SYNC };
pub const UNPROTECTED: SessionOptions = SessionOptions { is_protected: false, ..PROTECTED };

/// Long enough for the scrubber to verify every file.
pub const SCRUB_TIME: Duration = Duration::from_secs(70);

const SEGMENT_BYTES: u32 = 1000;

/// The contents of each file by path. A directory's path ends with a slash.
pub type Snapshot = BTreeMap<String, Vec<u8>>;

/// A replica on its own disk, with a running scrubber.
pub struct Node {
    pub disk: FaultyDisk,
    pub quota: Arc<Quota>,
    pub files: Arc<ReplicaFiles>,
    _scrubber: JoinSet<()>,
}

impl Node {
    pub fn new(seed: u64) -> Self {
        let disk = FaultyDisk::new(seed, None);
        let shards = Directory::new(Arc::new(disk.clone()), "shards");
        shards.create().and_then(|()| shards.sync_parent()).unwrap();
        Self::open(disk, u64::MAX).unwrap()
    }

    pub fn open(disk: FaultyDisk, max_bytes: u64) -> io::Result<Self> {
        let quota = Arc::new(Quota::new(max_bytes));
        let directory = Directory::new(Arc::new(disk.clone()), "shards/0");
        let files = ReplicaFiles::open(directory, quota.clone())?;
        let (mut scrubber, scrubbed_files) = (JoinSet::new(), files.clone());
        scrubber.spawn(async move { scrubbed_files.run_scrubber().await });
        Ok(Self { disk, quota, files, _scrubber: scrubber })
    }

    /// Starts a new process, with or without a power failure before it.
    pub fn restart(&mut self, cuts_power: bool) {
        self.disk.cancel_kill();
        self.disk.clear_faults();
        if cuts_power {
            self.disk.cut_power();
        }
        *self = Self::open(self.disk.clone(), u64::MAX).unwrap();
    }

    /// The data directory, without mirroring.
    pub fn get_raw_directory(&self) -> Directory {
        Directory::new(Arc::new(self.disk.clone()), "shards/0/data")
    }

    pub fn take_snapshot(&self) -> Snapshot {
        take_snapshot(&self.get_raw_directory())
    }

    pub fn flip_bit(&self, path: &str, offset: usize) {
        let path = Path::new("shards/0/data").join(path);
        self.disk.corrupt(&path, offset, &[self.disk.read_file(&path)[offset] ^ 0x40]);
    }
}

/// Reads all files. The contents of spare files are omitted, since no replica fsyncs them.
pub fn take_snapshot(data: &Directory) -> Snapshot {
    let list_names =
        |path: &str| data.child(path).list_entries().unwrap().into_iter().map(|entry| entry.0);
    let mut snapshot = Snapshot::new();
    let topic_paths = list_names("topics").filter(|name| !name.ends_with(".deleted"));
    for directory in topic_paths.map(|name| format!("topics/{name}/")).chain([String::new()]) {
        for name in list_names(&directory).filter(|name| name != "topics") {
            let path = format!("{directory}{name}");
            let contents =
                (!nsq_log::is_spare_file(&name)).then(|| data.read(&path).unwrap().unwrap());
            snapshot.insert(path, contents.unwrap_or_default());
        }
        snapshot.insert(directory, Vec::new());
    }
    snapshot
}

/// Both ends of one session.
pub struct Session {
    pub leader: JoinHandle<io::Error>,
    pub follower: JoinHandle<io::Error>,
    pub progress: watch::Receiver<Option<Progress>>,
    source: Arc<Source>,
}

impl Session {
    pub fn start(source: &Arc<Source>, files: &Arc<ReplicaFiles>, options: SessionOptions) -> Self {
        Self::start_with_buffer(source, files, options, 64 << 10)
    }

    /// A small `buffer_len` makes the connection slow.
    pub fn start_with_buffer(
        source: &Arc<Source>,
        files: &Arc<ReplicaFiles>,
        options: SessionOptions,
        buffer_len: usize,
    ) -> Self {
        let (leader_stream, follower_stream) = tokio::io::duplex(buffer_len);
        let ((sender, progress), leader, files) =
            (watch::channel(None), source.clone(), files.clone());
        let on_progress = move |progress| _ = sender.send(Some(progress));
        Self {
            leader: tokio::spawn(
                async move { leader.send(leader_stream, options, on_progress).await },
            ),
            follower: tokio::spawn(async move { files.receive(follower_stream, || ()).await }),
            progress,
            source: source.clone(),
        }
    }

    /// Starts a session, and waits until the follower has reconciled.
    pub async fn connect(source: &Arc<Source>, node: &Node, options: SessionOptions) -> Self {
        let mut session = Self::start(source, &node.files, options);
        assert!(
            session.commit().await,
            "{:?}",
            ((&mut session.leader).await, (&mut session.follower).await)
        );
        session
    }

    /// Waits until the follower has fsynced all operations. Returns false if the session ends.
    pub async fn commit(&mut self) -> bool {
        let sequence = self.source.request_commit();
        let is_durable = |progress: &Option<Progress>| {
            progress.is_some_and(|progress| progress.durable >= sequence)
        };
        let wait = timeout(Duration::from_secs(60), self.progress.wait_for(is_durable));
        wait.await.expect("the commit is stuck").is_ok()
    }

    /// Drops both ends, and waits until they have ended.
    pub async fn close(mut self) {
        for task in [&mut self.leader, &mut self.follower] {
            task.abort();
            let _ = task.await;
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.leader.abort();
        self.follower.abort();
    }
}

/// Opens or creates the log of `topic`.
pub fn open_log(source: &Source, topic: &str, checkpoint_end: Position) -> io::Result<Log> {
    let directory = source.directory().child("topics").child(topic);
    directory.create()?;
    Log::open(directory, Arc::new(Quota::new(u64::MAX)), SEGMENT_BYTES, checkpoint_end)
}

pub fn append_record(log: &mut Log, payload: &[u8]) -> Option<Position> {
    let fill =
        |writer: &mut nsq_log::RecordWriter| _ = writer.push(|buffer| buffer.extend(payload));
    log.append(payload.len() + 16, QuotaPolicy::Bypass, fill).ok()
}

pub fn flush_log(log: &mut Log) {
    let (flush, end) = (log.begin_flush(|_| false), log.end());
    flush.run().unwrap();
    log.end_flush(end);
}

/// Appends and flushes records of 116 bytes, 8 to a segment, with each of `values` as the content.
pub fn write_topic(source: &Source, topic: &str, values: std::ops::Range<u8>) -> Log {
    let mut log = open_log(source, topic, Position::default()).unwrap();
    values.for_each(|value| _ = append_record(&mut log, &[value; 100]).unwrap());
    flush_log(&mut log);
    log
}

/// Retries `operation` while a repair is in progress, as a broker does.
pub async fn retry_during_repair<T>(mut operation: impl FnMut() -> io::Result<T>) -> T {
    for _ in 0..200 {
        match operation() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                sleep(Duration::from_millis(50)).await
            }
            result => return result.unwrap(),
        }
    }
    panic!("the repair is stuck");
}

/// Reads all payloads from the disk.
pub async fn read_records(log: &mut Log) -> BTreeMap<Position, Vec<u8>> {
    log.clear_cache();
    let (mut records, mut next) = (BTreeMap::new(), Position::default());
    let to_owned =
        |record: nsq_log::Record| (record.position, record.end(), record.payload.to_vec());
    while let Some((position, end, payload)) =
        retry_during_repair(|| Ok(log.read_from(next)?.map(to_owned))).await
    {
        records.insert(position, payload);
        next = end;
    }
    records
}
