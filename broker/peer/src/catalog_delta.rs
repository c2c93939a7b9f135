//! The payload by which brokers replicate the catalog.

use std::collections::BTreeSet;

use nsq_catalog::{CatalogKey, CatalogUpdate};
use serde::{Deserialize, Serialize};

use crate::{DecodeError, PeerFrame};

/// The changes to the sender's catalog since its previous delta on this link.
///
/// It is encoded as JSON, so that a release can add settings without a new link version.
#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct CatalogDelta {
    #[serde(rename = "catalog")]
    pub update: CatalogUpdate,
    /// All of a hub's ephemeral channels, or `None` if they are unchanged.
    #[serde(rename = "ephemeral")]
    pub ephemeral_channels: Option<BTreeSet<CatalogKey>>,
}

impl CatalogDelta {
    /// Encodes a [`PeerFrame::CatalogDelta`] with `self` as its payload.
    pub fn encode_frame(&self) -> Vec<u8> {
        PeerFrame::CatalogDelta.encode_with_payload(|buffer| {
            serde_json::to_writer(buffer, self).expect("a catalog delta has only string keys");
        })
    }

    /// Decodes the payload of a [`PeerFrame::CatalogDelta`].
    pub fn decode_payload(payload: &[u8]) -> Result<Self, DecodeError> {
        serde_json::from_slice(payload).map_err(DecodeError::CatalogDelta)
    }
}
