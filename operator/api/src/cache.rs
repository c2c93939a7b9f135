//! A watch-based cache of Kubernetes objects.

use std::fmt::Debug;
use std::hash::Hash;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{StreamExt, TryStreamExt, stream};
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{ObjectRef, Store, store::Writer};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// The default server-side timeout of a watch. It also bounds how long a dead connection goes unnoticed.
pub const WATCH_TIMEOUT_SECONDS: u32 = 60;

/// Selects the Succeeded and Failed pods that match `label_selector`.
pub fn select_finished_pods(label_selector: &str) -> watcher::Config {
    // A field selector has no "or".
    let phases = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown";
    watcher::Config::default().labels(label_selector).fields(phases).page_size(100)
}

/// The bounds that a resource type must meet to be cached.
pub trait Watchable:
    Resource<DynamicType: Clone + Eq + Hash + Send + Sync>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Watchable for K where
    K: Resource<DynamicType: Clone + Eq + Hash + Send + Sync>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// A local copy of the objects that match a watch. Dropping it stops the watch.
pub struct Cache<K: Watchable> {
    store: Store<K>,
    kind: K::DynamicType,
    synced: watch::Receiver<bool>,
    has_failed: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl<K: Watchable<DynamicType = ()>> Cache<K> {
    /// Watches the objects that match `config`. See [`Cache::watch_kind`] for `on_change`.
    pub fn watch(
        api: Api<K>,
        config: watcher::Config,
        on_change: impl Fn(Option<&K>) + Send + 'static,
    ) -> Self {
        Self::watch_kind(api, (), config, on_change)
    }

    /// Watches every object of the kind, in all namespaces.
    pub fn watch_all(
        client: &kube::Client,
        on_change: impl Fn(Option<&K>) + Send + 'static,
    ) -> Self {
        Self::watch(Api::all(client.clone()), watcher::Config::default(), on_change)
    }

    /// Watches the single object called `name`.
    pub fn watch_named(api: Api<K>, name: &str, on_change: impl Fn() + Send + 'static) -> Self {
        let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
        Self::watch(api, config, move |_| on_change())
    }
}

impl<K: Watchable> Cache<K> {
    /// Watches objects of a `kind` that is chosen at run time.
    ///
    /// `on_change` is called after each change is stored. Its argument is `None` after a relist,
    /// when any object may have changed.
    pub fn watch_kind(
        api: Api<K>,
        kind: K::DynamicType,
        config: watcher::Config,
        on_change: impl Fn(Option<&K>) + Send + 'static,
    ) -> Self {
        Self::watch_filtered(api, kind, config, |event| vec![event], on_change)
    }

    /// Like [`Self::watch_kind`], but stores the events that `filter` returns for each one.
    pub fn watch_filtered(
        api: Api<K>,
        kind: K::DynamicType,
        config: watcher::Config,
        mut filter: impl FnMut(Event<K>) -> Vec<Event<K>> + Send + 'static,
        on_change: impl Fn(Option<&K>) + Send + 'static,
    ) -> Self {
        let writer = Writer::new(kind.clone());
        let store = writer.as_reader();
        let (synced_sender, synced) = watch::channel(false);
        let url = api.resource_url().to_owned();
        let has_failed = Arc::new(AtomicBool::new(false));
        let (failure_flag, timeout) =
            (has_failed.clone(), config.timeout.unwrap_or(WATCH_TIMEOUT_SECONDS));
        let events = watcher::watcher(api, config.timeout(timeout))
            .default_backoff()
            .modify(|object| object.meta_mut().managed_fields = None)
            .map_ok(move |event| stream::iter(filter(event)).map(Ok::<_, watcher::Error>))
            .try_flatten()
            .reflect(writer);
        let task = tokio::spawn(async move {
            let mut events = pin!(events);
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Apply(object) | Event::Delete(object)) => on_change(Some(&object)),
                    Ok(Event::Init | Event::InitApply(_)) => {}
                    Ok(Event::InitDone) => {
                        synced_sender.send_replace(true);
                        on_change(None);
                    }
                    Err(error) => {
                        failure_flag.fetch_or(*synced_sender.borrow(), Ordering::Relaxed);
                        tracing::warn!(%error, url, "watch failed; retrying");
                    }
                }
            }
        });
        Self { store, kind, synced, has_failed, _task: AbortOnDropHandle::new(task) }
    }

    /// The underlying reflector store.
    pub fn store(&self) -> &Store<K> {
        &self.store
    }

    /// Whether the initial list has completed.
    pub fn is_synced(&self) -> bool {
        *self.synced.borrow()
    }

    /// Whether the watch has ever failed after the initial list. It retries, but gives no sign of
    /// having caught up.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Waits until the initial list has completed.
    pub async fn wait_until_synced(&self) {
        self.synced
            .clone()
            .wait_for(|synced| *synced)
            .await
            .expect("the cache owns the watch task, which never returns");
    }

    /// Returns the object called `name`. `namespace` is `None` for a cluster-scoped kind.
    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<Arc<K>> {
        let mut key = ObjectRef::new_with(name, self.kind.clone());
        key.namespace = namespace.map(str::to_owned);
        self.store.get(&key)
    }

    /// Returns the object of a cache that was created by [`Cache::watch_named`].
    pub fn get_single(&self) -> Option<Arc<K>> {
        self.store.find(|_| true)
    }

    /// Returns the objects in `namespace`.
    pub fn list_namespace(&self, namespace: &str) -> Vec<Arc<K>> {
        self.store.state_filter(|object| object.meta().namespace.as_deref() == Some(namespace))
    }
}
