//! Enforces `--max-topics-and-channels`.

use nsq_catalog::Catalog;
use nsq_memory::MemoryLimitExceeded;
use nsq_queue::Nanos;
use nsq_settings::QuotaExceeded;

/// The reason that a client cannot create a topic or channel.
#[derive(Debug, thiserror::Error)]
pub enum EntityLimitError {
    #[error("there are {max_count} topics and channels, which is --max-topics-and-channels")]
    TooManyEntities { max_count: usize },
    #[error(
        "{entry_count} topics and channels exist or were deleted recently, \
         which is twice --max-topics-and-channels"
    )]
    TooManyTombstones { entry_count: usize },
    #[error("cannot create a topic or channel: {0}")]
    Memory(MemoryLimitExceeded),
    #[error(transparent)]
    Quota(#[from] QuotaExceeded),
    #[error(
        "this sidecar's namespace {0} would be charged for the new channel; subscribe at a hub first"
    )]
    ForeignSidecar(String),
}

/// Checks that `catalog` can take another entry: fewer than `max_count` may exist, and fewer than
/// twice that including tombstones. If necessary, it purges the tombstones up to `cutoff_time`.
/// Declared entries do not count, so that no number of them blocks a client.
pub(super) fn check_count(
    catalog: &mut Catalog,
    max_count: usize,
    cutoff_time: Nanos,
) -> Result<(), EntityLimitError> {
    if catalog.undeclared_entry_count() < max_count {
        return Ok(());
    }
    if catalog.existing_undeclared_count() >= max_count {
        return Err(EntityLimitError::TooManyEntities { max_count });
    }
    if catalog.undeclared_entry_count() / 2 >= max_count {
        catalog.purge_tombstones(cutoff_time);
    }
    if catalog.undeclared_entry_count() / 2 >= max_count {
        return Err(EntityLimitError::TooManyTombstones {
            entry_count: catalog.undeclared_entry_count(),
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use nsq_catalog::{Action, Change};

    use super::EntityLimitError::{TooManyEntities, TooManyTombstones};
    use super::*;

    fn create_catalog(topic_count: usize, actions: &[Action]) -> Catalog {
        let mut catalog = Catalog::default();
        for index in 0..topic_count {
            for &action in actions {
                let change = Change { action, topic: format!("t{index}"), channel: None };
                catalog.apply_change(&change, 100).unwrap();
            }
        }
        catalog
    }

    #[test]
    fn existing_entries_are_limited_to_max_count() {
        let catalog = &mut create_catalog(2, &[Action::Create]);
        assert!(check_count(catalog, 3, 0).is_ok());
        assert!(matches!(check_count(catalog, 2, 0), Err(TooManyEntities { max_count: 2 })));
    }

    #[test]
    fn tombstones_are_limited_to_twice_max_count_until_they_expire() {
        let catalog = &mut create_catalog(4, &[Action::Create, Action::Delete]);
        assert!(check_count(catalog, 3, 0).is_ok());
        assert!(matches!(check_count(catalog, 2, 0), Err(TooManyTombstones { entry_count: 4 })));
        assert!(check_count(catalog, 2, 200).is_ok());
    }
}
