//! Combines the pages of several shards into one.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use nsq_peer::{BrowsedMessage, MessageOrder, Page, PageToken};

/// By hub name, where a search continues in each shard that it has not finished. As `cursor` and
/// `next`, its text is a comma-separated list of `SEGMENT.OFFSET.INDEX.HUB`.
#[derive(Debug, Default)]
pub(crate) struct ClusterPageToken(pub BTreeMap<String, PageToken>);

impl FromStr for ClusterPageToken {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_entry = |entry: &str| {
            let mut parts = entry.splitn(4, '.');
            let token = (
                parts.next()?.parse().ok()?,
                parts.next()?.parse().ok()?,
                parts.next()?.parse().ok()?,
            );
            Some((parts.next()?.to_owned(), token))
        };
        let tokens: Option<_> = text.split(',').map(parse_entry).collect();
        tokens.map(Self).ok_or_else(|| "expected the \"next\" value of a previous page".to_owned())
    }
}

impl fmt::Display for ClusterPageToken {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let format_entry = |(hub, (segment, offset, index)): (_, &PageToken)| {
            format!("{segment}.{offset}.{index}.{hub}")
        };
        formatter.write_str(&Vec::from_iter(self.0.iter().map(format_entry)).join(","))
    }
}

/// A page of messages from all shards.
#[derive(Default)]
pub(crate) struct ClusterPage {
    pub messages: Vec<BrowsedMessage>,
    /// It is empty after the last page.
    pub next: ClusterPageToken,
}

impl ClusterPage {
    /// Merges each hub's page by timestamp, up to `limit` messages. It stops where a shard's page
    /// ends before its log does, since that shard's next message may precede those of the others.
    pub fn merge(pages: Vec<(String, Page)>, order: MessageOrder, limit: usize) -> Self {
        let mut shards = Vec::from_iter(pages.into_iter().map(|(hub, page)| {
            (hub, page.messages.into_iter().zip(page.tokens).peekable(), page.next)
        }));
        let mut messages = Vec::new();
        while messages.len() < limit
            && shards.iter().all(|(_, remaining, next)| remaining.len() > 0 || next.is_none())
        {
            let heads = shards
                .iter_mut()
                .filter_map(|(_, remaining, _)| Some((remaining.peek()?.0.timestamp, remaining)));
            let first = match order {
                MessageOrder::Oldest => heads.min_by_key(|(timestamp, _)| *timestamp),
                MessageOrder::Newest => heads.max_by_key(|(timestamp, _)| *timestamp),
            };
            let Some((message, _)) = first.and_then(|(_, remaining)| remaining.next()) else {
                break;
            };
            messages.push(message);
        }
        let tokens = shards.into_iter().filter_map(|(hub, mut remaining, next)| {
            Some((hub, remaining.next().map(|(_, token)| token).or(next)?))
        });
        Self { messages, next: ClusterPageToken(tokens.collect()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Creates a page in which each message's offset is its timestamp.
    fn create_page(hub: &str, timestamps: &[u32], next_offset: Option<u32>) -> (String, Page) {
        let create_message = |timestamp| {
            serde_json::from_value(json!({ "id": "", "timestamp": timestamp, "attempts": 0 }))
                .unwrap()
        };
        let page = Page {
            messages: timestamps.iter().map(create_message).collect(),
            tokens: timestamps.iter().map(|timestamp| (0, *timestamp, 0)).collect(),
            next: next_offset.map(|offset| (0, offset, 0)),
        };
        (hub.to_owned(), page)
    }

    #[test]
    fn merge_orders_by_timestamp_and_continues_at_each_first_unused_message() {
        use MessageOrder::{Newest, Oldest};
        let page = create_page;
        for (order, limit, pages, expected, expected_next) in [
            (Oldest, 9, [page("a", &[1, 4], None), page("b", &[2], None)], &[1, 2, 4][..], ""),
            (
                Newest,
                2,
                [page("a", &[4, 1], None), page("b", &[3, 2], None)],
                &[4, 3],
                "0.1.0.a,0.2.0.b",
            ),
            (Oldest, 9, [page("a", &[1], Some(2)), page("b", &[5], None)], &[1], "0.2.0.a,0.5.0.b"),
            (Newest, 9, [page("a", &[], Some(7)), page("b", &[], None)], &[], "0.7.0.a"),
        ] {
            let merged = ClusterPage::merge(pages.into(), order, limit);
            assert_eq!(
                Vec::from_iter(merged.messages.iter().map(|message| message.timestamp)),
                expected
            );
            assert_eq!(merged.next.to_string(), expected_next);
        }
    }

    #[test]
    fn token_round_trips_with_dots_in_a_hub_name() {
        let text = "1.2.3.a.example,4.5.6.b";
        assert_eq!(text.parse::<ClusterPageToken>().unwrap().to_string(), text);
        assert!("1.2.3.a,".parse::<ClusterPageToken>().is_err());
    }
}
