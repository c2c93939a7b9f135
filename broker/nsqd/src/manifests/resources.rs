//! Collects Topic and Channel resources, and an NsqCluster's `defaultAcks` and
//! `autoCreateTopics`, from YAML documents.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use nsq_catalog::{DeclaredTopic, DesiredState};
use nsq_settings::{Acks, ChannelSettings, Rights, TopicAccess, TopicSettings};
use serde::Deserialize;
use serde_yaml::{Mapping, Value};

use super::spec::{parse_settings, remove_null_fields, take_name, take_string};
use crate::config::read_text;

const GROUP: &str = "kube-nsq.dev";
const API_VERSION: &str = "kube-nsq.dev/v1alpha1";

/// The namespace of a resource whose manifest has none.
const DEFAULT_NAMESPACE: &str = "default";

/// The `metadata.name` of a resource, and the namespace if it is that of a cluster's member. All
/// other resources are treated as being in one namespace.
type ResourceKey = (String, Option<String>);

/// The parsed resources.
#[derive(Default)]
pub(super) struct Resources {
    /// With their NSQ names.
    topics: BTreeMap<ResourceKey, (String, DeclaredTopic)>,
    /// By `metadata.name` and namespace.
    channels: BTreeMap<(String, String), ChannelResource>,
    forbids_undeclared_topics: bool,
    /// The strongest of the NsqClusters' levels.
    default_acks: Option<Acks>,
    /// The number of documents of any kind.
    document_count: usize,
}

/// A Channel resource. `topic` is the `metadata.name` of its Topic.
struct ChannelResource {
    file: PathBuf,
    topic: String,
    topic_namespace: String,
    name: String,
    settings: ChannelSettings,
}

/// The field of a Topic's spec that is not one of its settings.
#[derive(Deserialize)]
struct AccessSpec {
    #[serde(default)]
    access: TopicAccess,
}

impl Resources {
    /// The number of documents that were added, of any kind.
    pub(super) fn document_count(&self) -> usize {
        self.document_count
    }

    /// Adds every document in `file`.
    pub(super) fn add_file(&mut self, file: &Path) -> anyhow::Result<()> {
        let text = read_text(file)?;
        for document in serde_yaml::Deserializer::from_str(&text) {
            let mut document = Value::deserialize(document)?;
            document.apply_merge()?;
            self.add_document(document, file)?;
        }
        Ok(())
    }

    /// Adds one document or the items of a list. Documents of other API groups are ignored.
    fn add_document(&mut self, document: Value, file: &Path) -> anyhow::Result<()> {
        if document.is_null() {
            return Ok(());
        }
        self.document_count += 1;
        let get_string =
            |field| document[field].as_str().with_context(|| format!("a document has no {field}"));
        let (version, kind) = (get_string("apiVersion")?, get_string("kind")?);
        if let Some(items) = document["items"].as_sequence().filter(|_| kind.ends_with("List")) {
            return items.iter().try_for_each(|item| self.add_document(item.clone(), file));
        }
        if version.split('/').next() != Some(GROUP) {
            return Ok(());
        }
        if kind == "NsqCluster" {
            let acks = Option::deserialize(&document["spec"]["defaultAcks"]);
            self.default_acks =
                self.default_acks.max(acks.context("NsqCluster: spec.defaultAcks")?);
            let auto_creates = Option::deserialize(&document["spec"]["autoCreateTopics"]);
            self.forbids_undeclared_topics |=
                auto_creates.context("NsqCluster: spec.autoCreateTopics")? == Some(false);
            return Ok(());
        }
        ensure!(version == API_VERSION, "apiVersion: {version} is unknown; use {API_VERSION}");
        let name = document["metadata"]["name"]
            .as_str()
            .with_context(|| format!("a {kind} has no metadata.name"))?;
        let mut spec = document["spec"]
            .as_mapping()
            .cloned()
            .with_context(|| format!("{kind} {name} has no spec"))?;
        remove_null_fields(&mut spec);
        let namespace = document["metadata"]["namespace"].as_str().unwrap_or(DEFAULT_NAMESPACE);
        let result = match kind {
            "Topic" => self.add_topic(name, namespace, spec),
            "Channel" => self.add_channel(name, namespace, spec, file),
            _ => bail!("kind: {kind} is unknown; use Topic, Channel or NsqCluster"),
        };
        result.with_context(|| format!("{kind} {name}"))
    }

    fn add_topic(
        &mut self,
        resource: &str,
        namespace: &str,
        mut spec: Mapping,
    ) -> anyhow::Result<()> {
        take_string(&mut spec, "cluster")?.context("spec.cluster: it is missing")?;
        let cluster_namespace = take_string(&mut spec, "clusterNamespace")?;
        let cluster_namespace = cluster_namespace.as_deref().unwrap_or(namespace);
        spec.remove("homeHub");
        let name = take_name(&mut spec, "topicName", resource)?;
        let access_spec = Mapping::from_iter(spec.remove_entry("access"));
        let AccessSpec { access } = parse_settings(access_spec)?;
        let settings: TopicSettings = parse_settings(spec)?;
        settings.validate().map_err(|error| anyhow!("spec.{error}"))?;
        let key =
            (resource.to_owned(), (cluster_namespace != namespace).then(|| namespace.to_owned()));
        let is_duplicate =
            self.topics.iter().any(|(other, (other_name, _))| *other != key && *other_name == name);
        ensure!(!is_duplicate, "another Topic already declares the name {name}");
        let topic = DeclaredTopic {
            settings: Some(settings),
            rights: Some(Rights::resolve(&access, namespace, cluster_namespace)),
            ..DeclaredTopic::default()
        };
        self.topics.insert(key, (name, topic));
        Ok(())
    }

    fn add_channel(
        &mut self,
        resource: &str,
        namespace: &str,
        mut spec: Mapping,
        file: &Path,
    ) -> anyhow::Result<()> {
        let channel = ChannelResource {
            file: file.to_owned(),
            topic: take_string(&mut spec, "topic")?.context("spec.topic: it is missing")?,
            topic_namespace: take_string(&mut spec, "topicNamespace")?
                .unwrap_or_else(|| namespace.to_owned()),
            name: take_name(&mut spec, "channelName", resource)?,
            settings: parse_settings(spec)?,
        };
        self.channels.insert((resource.to_owned(), namespace.to_owned()), channel);
        Ok(())
    }

    /// Resolves each Channel's Topic, and validates the channels. The result has no revision yet.
    pub(super) fn into_desired_state(self) -> anyhow::Result<DesiredState> {
        let mut topics = BTreeMap::from_iter(self.topics.values().cloned());
        let mut channel_resources = BTreeMap::new();
        for ((resource, _), channel) in self.channels {
            let ChannelResource { file, topic, topic_namespace, name, settings } = channel;
            let create_error =
                |cause: String| anyhow!("{}: Channel {resource}: {cause}", file.display());
            let find_topic = |namespace| self.topics.get(&(topic.clone(), namespace));
            let (topic, _) =
                find_topic(Some(topic_namespace)).or_else(|| find_topic(None)).ok_or_else(
                    || create_error(format!("spec.topic: no manifest has a Topic {topic}")),
                )?;
            settings
                .validate(topic, &name)
                .map_err(|error| create_error(format!("spec.{error}")))?;
            let previous = channel_resources.insert((topic, name.clone()), resource.clone());
            if previous.is_some_and(|previous| previous != resource) {
                return Err(create_error(format!(
                    "another Channel already declares the name {name}"
                )));
            }
            topics.entry(topic.clone()).or_default().channels.insert(name, settings);
        }
        let state = DesiredState {
            default_acks: self.default_acks,
            forbids_undeclared_topics: self.forbids_undeclared_topics,
            topics,
            ..DesiredState::default()
        };
        let mut state = state.with_dead_letter_rights();
        // The manifests have one author, who may move a topic to any namespace.
        state.topics.values_mut().for_each(|topic| topic.is_transferred = true);
        Ok(state)
    }
}
