//! Writes thousands of objects concurrently. kubectl sends one request at a time.

use futures::{StreamExt, stream};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, TypeMeta};
use kube::config::Kubeconfig;
use kube::{Api, Client, Config, ResourceExt};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::read_env_var;

const MAX_CONCURRENT_REQUESTS: usize = 16;

/// A client of the Kubernetes API in one namespace.
pub struct ApiClient {
    client: Client,
    namespace: String,
    runtime: Runtime,
}

impl ApiClient {
    /// Connects with the tests' kubeconfig.
    pub fn connect(namespace: &str) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let kubeconfig = Kubeconfig::read_from(read_env_var("NSQ_TEST_KUBECONFIG")).unwrap();
        let client = runtime.block_on(async {
            let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await;
            config.unwrap().try_into().unwrap()
        });
        Self { client, namespace: namespace.to_owned(), runtime }
    }

    /// Creates `objects`.
    pub fn create_all(&self, objects: impl Iterator<Item = Value>) {
        self.send_all(objects, async |api, object| api.create(&Default::default(), &object).await);
    }

    /// Merges the status of each of `objects` into the stored one.
    pub fn patch_statuses(&self, objects: impl Iterator<Item = Value>) {
        self.send_all(objects, async |api, object| {
            api.patch_status(&object.name_any(), &Default::default(), &Patch::Merge(&object)).await
        });
    }

    fn send_all(
        &self,
        objects: impl Iterator<Item = Value>,
        send: impl AsyncFn(Api<DynamicObject>, DynamicObject) -> kube::Result<DynamicObject>,
    ) {
        let send_object = async |object| {
            let object: DynamicObject = serde_json::from_value(object).unwrap();
            let types: &TypeMeta = object.types.as_ref().expect("the object has no kind");
            let kind = ApiResource::from_gvk(&GroupVersionKind::try_from(types).unwrap());
            let api = Api::namespaced_with(self.client.clone(), &self.namespace, &kind);
            send(api, object).await.unwrap();
        };
        let requests =
            stream::iter(objects).for_each_concurrent(MAX_CONCURRENT_REQUESTS, send_object);
        self.runtime.block_on(requests);
    }
}
