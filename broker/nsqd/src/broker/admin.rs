//! Dispatches admin requests to the services.

use nsq_catalog::{AdminError, Catalog};
use nsq_peer::{AdminRequest, AdminResponse, BrowseQuery};

use super::Broker;
use crate::services::{MessageBrowser, redrive_dead_letters};

impl Broker {
    /// Executes a request from discovery or from the broker's own HTTP API.
    pub(crate) async fn handle_admin_request(
        &self,
        request: AdminRequest,
    ) -> Result<AdminResponse, AdminError> {
        if let AdminRequest::Redrive { topic, .. }
        | AdminRequest::PreviewRewind { topic, .. }
        | AdminRequest::Browse(BrowseQuery { topic, .. })
        | AdminRequest::EditMessages { query: BrowseQuery { topic, .. }, .. } = &request
        {
            self.catalog.get_or_open_topic(topic);
        }
        Ok(match request {
            AdminRequest::Change(change) => {
                self.catalog.apply_client_change(&change, None).await?;
                AdminResponse::Done
            }
            AdminRequest::Enqueue { key, bodies_base64 } => {
                self.enqueue_messages(&key, &bodies_base64).await?;
                AdminResponse::Done
            }
            AdminRequest::Redrive { topic, channel, id } => AdminResponse::Redriven(
                redrive_dead_letters(&self.catalog, &self.topics, &topic, &channel, id).await?,
            ),
            AdminRequest::Browse(query) => {
                AdminResponse::Page(self.shared.browser.browse(&self.topics, query).await?)
            }
            AdminRequest::EditMessages { action, query } => {
                AdminResponse::Edited(self.shared.browser.edit(&self.topics, action, query).await?)
            }
            AdminRequest::PreviewRewind { topic, channel, to } => AdminResponse::RewindPreview(
                MessageBrowser::preview_rewind(&self.topics, &topic, &channel, to)?,
            ),
            AdminRequest::GetNameRecords(keys) => AdminResponse::NameRecords(
                (self.catalog)
                    .read(|catalog| keys.iter().map(|key| catalog.get_name_record(key)).collect()),
            ),
            AdminRequest::CountOwnedNames => {
                AdminResponse::OwnedNames(self.catalog.edit_catalog(Catalog::count_owned_names))
            }
            AdminRequest::Clients { topic } => {
                AdminResponse::Clients(self.list_connections(&topic))
            }
        })
    }
}
