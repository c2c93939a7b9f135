//! The operations that read or change the messages of every shard.

use futures::future::try_join_all;
use nsq_catalog::AdminError;
use nsq_peer::{
    AdminRequest, AdminResponse, BrowseQuery, EditAction, EditCounts, Page, PageToken,
    RewindPreview,
};

use crate::pagination::{ClusterPage, ClusterPageToken};
use crate::{Brokers, LookupService};

impl<B: Brokers> LookupService<B> {
    /// Returns the page that `query` selects from `start` on. Without an order, it reads the shards
    /// one after another.
    pub(crate) async fn browse_shards(
        &self,
        query: BrowseQuery,
        start: Option<ClusterPageToken>,
    ) -> Result<ClusterPage, AdminError> {
        let hubs = self.list_all_hubs()?;
        let Some(order) = query.order else {
            return self.browse_in_sequence(hubs, query, start.unwrap_or_default()).await;
        };
        let starts = hubs.into_iter().filter_map(|hub| match &start {
            Some(start) => start.0.get(&hub).map(|token| (hub, *token)),
            None => Some((hub, order.first_token())),
        });
        let fetch_page = |(hub, start): (String, PageToken)| {
            let query = BrowseQuery { start, ..query.clone() };
            async move { self.browse_hub(&hub, query).await.map(|page| (hub, page)) }
        };
        let requests = Vec::from_iter(starts.map(fetch_page));
        Ok(ClusterPage::merge(try_join_all(requests).await?, order, query.limit))
    }

    /// Reads `hubs` from the one in `start` on, until one of them has a further page.
    async fn browse_in_sequence(
        &self,
        hubs: Vec<String>,
        mut query: BrowseQuery,
        mut start: ClusterPageToken,
    ) -> Result<ClusterPage, AdminError> {
        let (first_hub, first_token) = start.0.pop_first().unwrap_or_default();
        let mut result = ClusterPage::default();
        for hub in hubs {
            if hub < first_hub {
                continue;
            }
            query.start = if hub == first_hub { first_token } else { PageToken::default() };
            let page = self.browse_hub(&hub, query.clone()).await?;
            query.limit = query.limit.saturating_sub(page.messages.len());
            result.messages.extend(page.messages);
            if let Some(token) = page.next {
                result.next.0.insert(hub, token);
                break;
            }
        }
        Ok(result)
    }

    async fn browse_hub(&self, hub: &str, query: BrowseQuery) -> Result<Page, AdminError> {
        match self.brokers.send_request(hub, AdminRequest::Browse(query)).await? {
            AdminResponse::Page(page) => Ok(page),
            _ => Err(create_response_type_error(hub, "browse")),
        }
    }

    /// Counts what a rewind of `channel` to the timestamp `to` would add on all hubs.
    pub(crate) async fn preview_rewind(
        &self,
        topic: String,
        channel: String,
        to: u64,
    ) -> Result<RewindPreview, AdminError> {
        let request = AdminRequest::PreviewRewind { topic, channel, to };
        let mut previews = Vec::new();
        for hub in self.list_all_hubs()? {
            match self.brokers.send_request(&hub, request.clone()).await? {
                AdminResponse::RewindPreview(preview) => previews.push(preview),
                _ => return Err(create_response_type_error(&hub, "rewind preview")),
            }
        }
        Ok(previews.into_iter().sum())
    }

    /// Applies `action` to the messages that `query` selects on every hub, up to its limit in total.
    pub(crate) async fn edit_messages(
        &self,
        action: EditAction,
        query: BrowseQuery,
    ) -> Result<EditCounts, AdminError> {
        let mut total = EditCounts::default();
        for hub in self.list_all_hubs()? {
            let limit @ 1.. = query.limit.saturating_sub(total.edited as usize) else { break };
            let query = BrowseQuery { limit, ..query.clone() };
            match self
                .brokers
                .send_request(&hub, AdminRequest::EditMessages { action, query })
                .await
            {
                Ok(AdminResponse::Edited(counts)) => total += counts,
                Ok(_) => return Err(create_response_type_error(&hub, "message edit")),
                Err(error) if total.edited == 0 => return Err(error),
                Err(error) => {
                    return Err(AdminError::Unavailable(format!(
                        "{action} changed {} messages on other shards, and then failed at {hub}: {error}",
                        total.edited
                    )));
                }
            }
        }
        Ok(total)
    }

    /// Redrives the dead letters of `channel` on every hub, or only the message `id`. Returns how
    /// many were redriven.
    pub(crate) async fn redrive_channel(
        &self,
        topic: String,
        channel: String,
        id: Option<u64>,
    ) -> Result<u64, AdminError> {
        let request = AdminRequest::Redrive { topic, channel, id };
        let mut total_count = 0;
        for hub in self.list_all_hubs()? {
            match self.brokers.send_request(&hub, request.clone()).await? {
                AdminResponse::Redriven(count) => total_count += count,
                _ => return Err(create_response_type_error(&hub, "redrive")),
            }
        }
        Ok(total_count)
    }
}

fn create_response_type_error(hub: &str, request_type: &str) -> AdminError {
    AdminError::Unavailable(format!(
        "hub {hub} sent the wrong response type for a {request_type} request"
    ))
}
